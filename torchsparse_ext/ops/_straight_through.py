"""The straight-through gradient."""

from typing import Any

import torch
from torch import Tensor


def straight_through(value: Tensor, source: Tensor) -> Tensor:
    """Return a copy of `value` whose gradient goes, unchanged, to `source`."""
    return _StraightThrough.apply(value.detach(), source)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor) -> Tensor:
        return value.clone()  # autograd would forbid in-place changes to a view

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad
