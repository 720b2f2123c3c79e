"""Masking in one pass: `torch.where` on a bool mask is several times slower than a copy."""

from typing import Any

import torch
from torch import Tensor

from .. import backends
from ._checks import ANY_FLOAT, check_companion, check_dtype
from ._library import define, needs_torch_ops


def apply_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """`x` where `mask` is true and zero elsewhere; so is its gradient."""
    if mask is None:
        return x
    return torch.where(mask, x, 0) if needs_torch_ops() else _op(x, mask)


def _check(x: Tensor, mask: Tensor) -> None:
    check_dtype("apply_mask", "x", x, ANY_FLOAT)
    check_companion("apply_mask", "mask", mask, torch.bool, x.shape, x)


def _fake(x: Tensor, mask: Tensor) -> Tensor:
    _check(x, mask)
    return x.new_empty(x.shape)


def _compute(x: Tensor, mask: Tensor) -> Tensor:
    _check(x, mask)
    return backends.run("apply_mask", x.device, x, mask)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return apply_mask(grad, *ctx.saved_tensors), None


_op = define("apply_mask(Tensor x, Tensor mask) -> Tensor", _compute, _fake, _save, _backward)
