"""A linear layer's product with a masked weight, and the masked weight gradient that it needs."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import backends
from ._checks import ANY_FLOAT, check_companion, check_dtype, check_features, check_tensors
from ._gpu_plans import needs_only_autograd, try_masked_matmul
from ._library import as_rows, autocast_dtype, define, needs_torch_ops


def masked_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(x, weight * mask, bias)` for a bool mask. Autograd and autocast work."""
    if type(x) is Tensor and x.is_cuda:
        if (y := try_masked_matmul(x, weight, mask, bias, _check_matmul)) is not None:
            return y
        if needs_only_autograd(x, weight, mask, bias):
            return _PlannedMatmul.apply(x, weight, mask, bias)
    check_tensors("masked_matmul", x=x, weight=weight, mask=mask)
    if needs_torch_ops():
        return F.linear(x, torch.where(mask, weight, 0), bias)
    x, weight, bias = _autocast(x, weight, bias)
    return _masked_op(x, weight, mask, bias)


def pruned_matmul(
    x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None, dense_gradient: bool
) -> Tensor:
    """Return `F.linear(x, weight, bias)`, which may skip the weight's zeros outside `mask`.

    Without `dense_gradient`, the weight's gradient outside the mask may be left at zero.
    """
    if not x.is_cpu or needs_torch_ops():
        return F.linear(x, weight, bias)
    x, weight, bias = _autocast(x, weight, bias)
    return _pruned_op(x, weight, mask, bias, dense_gradient)


def measure_mask(mask: Tensor) -> None:
    """Look at a GPU's mask that has just changed, so that `masked_matmul` need not wait for it."""
    if type(mask) is Tensor and mask.is_cuda and mask.dim() == 2 and mask.data_ptr():
        backends.run("measure_mask", mask.device, mask)


def _autocast(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    if dtype := autocast_dtype(x):
        return x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return x, weight, bias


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


def _fake_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None, *_: bool) -> Tensor:
    _check_matmul(x, weight, mask, bias)
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _compute_matmul(
    name: str, x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None, *_: bool
) -> Tensor:
    _check_matmul(x, weight, mask, bias)
    y = _run_without_autocast(name, as_rows(x), weight, mask, bias)
    return y.view(*x.shape[:-1], weight.shape[0])


def _run_without_autocast(name: str, first: Tensor, *others: Tensor | None) -> Tensor:
    if autocast_dtype(first) is None:
        return backends.run(name, first.device, first, *others)
    with torch.autocast(first.device.type, enabled=False):
        return backends.run(name, first.device, first, *others)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[4:]  # `dense_gradient`, which only the pruned product has


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, mask = ctx.saved_tensors
    needs_x, needs_weight, _, needs_bias = ctx.needs_input_grad[:4]
    is_pruned, dense_gradient = bool(ctx.options), any(ctx.options)
    matmul, outer = (_pruned_op, _pruned_outer_op) if is_pruned else (_masked_op, _outer_op)
    rows, grad_weight = as_rows(grad), None
    if needs_weight:
        grad_weight = rows.T @ as_rows(x) if dense_gradient else outer(rows, as_rows(x), mask)
    grad_x = matmul(grad, weight.T, mask.T, None, *ctx.options) if needs_x else None
    grad_bias = rows.sum(0) if needs_bias else None
    return grad_x, grad_weight, None, grad_bias, *(None for _ in ctx.options)


class _PlannedMatmul(torch.autograd.Function):
    """Gives a planned call the op's gradient, without the dispatcher's cost to the host."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, mask, bias = inputs
        y = try_masked_matmul(x, weight, mask, bias, _check_matmul)
        y = _masked_op(*inputs) if y is None else y.detach()  # it must not be a view
        _save(ctx, inputs, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _matmul_backward(ctx, grad)


def _fake_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    return x.new_empty(mask.shape)


def _compute_outer(name: str, grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    """Return the masked weight gradient, `(grad.T @ x) * mask`."""
    (tokens, in_features), out_features = x.shape, grad.shape[-1]
    check_dtype(name, "x", x, ANY_FLOAT)
    check_companion(name, "grad", grad, x.dtype, (tokens, out_features), x)
    check_companion(name, "mask", mask, torch.bool, (out_features, in_features), x)
    return _run_without_autocast(name, grad, x, mask)


def _outer_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
    grad, x, mask = ctx.saved_tensors
    return _masked_op(x, upstream, mask, None), _masked_op(grad, upstream.T, mask.T, None), None


def _define_matmul(name: str, options: str = "") -> Any:
    schema = f"{name}(Tensor x, Tensor weight, Tensor mask, Tensor? bias{options}) -> Tensor"
    return define(schema, partial(_compute_matmul, name), _fake_matmul, _save, _matmul_backward)


def _define_outer(name: str) -> Any:
    schema = f"{name}(Tensor grad, Tensor x, Tensor mask) -> Tensor"
    return define(schema, partial(_compute_outer, name), _fake_outer, _save, _outer_backward)


_masked_op, _outer_op = _define_matmul("masked_matmul"), _define_outer("masked_outer")
_pruned_op = _define_matmul("pruned_matmul", ", bool dense_gradient")
_pruned_outer_op = _define_outer("pruned_outer")
