"""Masking in one pass: `torch.where` on a bool mask is several times slower than a copy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ._checks import ANY_FLOAT, check_companion, check_dtype
from ._library import define, needs_torch_ops


def apply_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return `x` where `mask` is true and zero elsewhere. The gradient is masked likewise."""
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


def define_masking(schema: str, compute: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    """Register an op whose first input gets the output's gradient, masked by its last input."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[-1])
        ctx.other_grads = (None,) * (len(inputs) - 1)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return apply_mask(grad, *ctx.saved_tensors), *ctx.other_grads

    return define(schema, compute, fake, save, backward)


_op = define_masking("apply_mask(Tensor x, Tensor mask) -> Tensor", _compute, _fake)
