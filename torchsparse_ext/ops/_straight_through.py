"""The straight-through gradient."""

from typing import Any

import torch
from torch import Tensor


def straight_through(value: Tensor, source: Tensor) -> Tensor:
    """Exactly `value`, with its whole gradient going to `source`."""
    return _StraightThrough.apply(value.detach(), source)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor) -> Tensor:
        return value.clone()  # a view could not be changed in place by whoever uses it next

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad
