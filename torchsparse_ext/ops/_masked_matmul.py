"""A linear layer's product with a masked weight, and the masked weight gradient that it needs."""

from typing import Any

import torch
from torch import Tensor

from .. import backends
from ._checks import (
    ANY_FLOAT,
    as_rows,
    autocast_dtype,
    check_companion,
    check_dtype,
    check_features,
)
from ._library import define


def masked_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear(x, weight * mask, bias)` for a bool mask, with its gradients. Follows autocast."""
    if dtype := autocast_dtype(x):
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return _matmul_op(x, weight, mask, bias)


def _check_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> None:
    check_dtype("masked_matmul", "x", x, ANY_FLOAT)
    if weight.dim() != 2:
        raise ValueError(
            "masked_matmul: weight must be [out_features, in_features], "
            f"found shape {list(weight.shape)}."
        )
    check_features("masked_matmul", x, weight.shape[1])
    check_companion("masked_matmul", "weight", weight, x.dtype, weight.shape, x)
    check_companion("masked_matmul", "mask", mask, torch.bool, weight.shape, x)
    check_companion("masked_matmul", "bias", bias, x.dtype, weight.shape[:1], x)


def _fake_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
    _check_matmul(x, weight, mask, bias)
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _compute_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
    _check_matmul(x, weight, mask, bias)
    with torch.autocast(x.device.type, enabled=False):
        y = backends.run("masked_matmul", x.device, as_rows(x), weight, mask, bias)
    return y.view(*x.shape[:-1], weight.shape[0])


def _save_three(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, mask = ctx.saved_tensors
    needs_x, needs_weight, _, needs_bias = ctx.needs_input_grad
    rows = as_rows(grad)
    return (
        _matmul_op(grad, weight.T, mask.T, None) if needs_x else None,
        _outer_op(rows, as_rows(x), mask) if needs_weight else None,
        None,
        rows.sum(0) if needs_bias else None,
    )


def _fake_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    return x.new_empty(mask.shape)


def _compute_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    (tokens, in_features), out_features = x.shape, grad.shape[-1]
    check_dtype("masked_outer", "x", x, ANY_FLOAT)
    check_companion("masked_outer", "grad", grad, x.dtype, (tokens, out_features), x)
    check_companion("masked_outer", "mask", mask, torch.bool, (out_features, in_features), x)
    with torch.autocast(x.device.type, enabled=False):
        return backends.run("masked_outer", x.device, grad, x, mask)


def _outer_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
    grad, x, mask = ctx.saved_tensors
    return _matmul_op(x, upstream, mask, None), _matmul_op(grad, upstream.T, mask.T, None), None


_matmul_op = define(
    "masked_matmul(Tensor x, Tensor weight, Tensor mask, Tensor? bias) -> Tensor",
    _compute_matmul,
    _fake_matmul,
    _save_three,
    _matmul_backward,
)
_outer_op = define(
    "masked_outer(Tensor grad, Tensor x, Tensor mask) -> Tensor",
    _compute_outer,
    _fake_outer,
    _save_three,
    _outer_backward,
)
