"""A linear layer's product with a packed weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_exporting

from .. import backends
from ..backends.native.cpu.fast_path import try_linear
from ..formats import GridParams, KernelLayout, parse_layout
from ._checks import KERNEL_DTYPES, check_companion, check_dtype, check_features, check_tensors
from ._fake_quantize import check_grid_params
from ._gpu_plans import try_packed_linear
from ._library import autocast_dtype, define, needs_torch_ops
from ._packed_lookup import check_buffer, decode
from ._packed_weight import PackedWeight


def packed_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear` of `x` and the `packed_weight` of a packed layer. Autocast works.

    Gradients reach `x` and `bias`, through a decoded weight; the weight itself is fixed.
    """
    if type(weight) is not PackedWeight:
        raise TypeError(
            "packed_linear: weight must be the packed_weight of a packed layer, "
            f"found {type(weight).__name__}."
        )
    data = weight._buffers["data"]
    if type(x) is Tensor and x.is_cuda and x.dtype is weight.dtype is not torch.float64:
        y = try_packed_linear(x, data, weight.layout, bias, _checked_layout)
    else:
        y = try_linear(weight.layout, data, x, bias, None)
    if y is not None:
        return y
    check_tensors("packed_linear", x=x)
    if x.layout is torch.jagged:
        values, offsets, lengths = x.values(), x.offsets(), x.lengths()  # type: ignore[attr-defined]
        product = packed_linear(values, weight, bias)
        return torch.nested.nested_tensor_from_jagged(product, offsets, lengths)
    if dtype := autocast_dtype(x):
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    else:
        check_dtype("packed_linear", "the input, like the layer,", x, (weight.dtype,))
    if needs_torch_ops() or x.dtype is torch.float64:
        return F.linear(x, decode(weight.data, weight.layout, weight.shape[0]).to(x.dtype), bias)
    return _op(x, weight.data, weight.layout, bias)


def try_rounded_linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, grid: GridParams
) -> Tensor | None:
    """Quantize each token of `x` and run `packed_linear`, in one op that may use integer kernels.

    That op is for inference on the CPU; anywhere else this returns None.
    """
    data = weight._buffers["data"]
    if (y := try_linear(weight.layout, data, x, bias, grid)) is not None:
        return y
    check_tensors("packed_linear", x=x)
    needs_grad = x.requires_grad or (bias is not None and bias.requires_grad)
    # A program is exported to run inference, whether or not gradients were on at the time.
    if (needs_grad and torch.is_grad_enabled() and not is_exporting()) or needs_torch_ops():
        return None
    if not x.is_cpu or x.is_nested or autocast_dtype(x):
        return None
    if x.dtype != weight.dtype or x.dtype is torch.float64:
        return None
    return _rounded_op(x, data, weight.layout, bias, *grid)


def _fake(x: Tensor, data: Tensor, layout: str, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], parse_layout(layout).encoding.rows)


def _checked_layout(x: Tensor, data: Tensor, key: str, bias: Tensor | None) -> KernelLayout:
    layout = parse_layout(key)
    check_dtype("packed_linear", "x", x, KERNEL_DTYPES)
    check_features("packed_linear", x, layout.encoding.cols)
    check_companion("packed_linear", "bias", bias, x.dtype, (layout.encoding.rows,), x)
    check_buffer("packed_linear", data, layout, x)
    return layout


def _compute(x: Tensor, data: Tensor, key: str, bias: Tensor | None) -> Tensor:
    layout = _checked_layout(x, data, key, bias)
    return backends.run(f"{layout.name}.linear", x.device, layout, data, x, bias)


def _compute_rounded(x: Tensor, data: Tensor, key: str, bias: Tensor | None, *grid: Any) -> Tensor:
    layout, grid = _checked_layout(x, data, key, bias), GridParams(*grid)
    check_grid_params("packed_linear", grid)
    return backends.run(f"{layout.name}.rounded_linear", x.device, layout, data, x, bias, grid)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.layout = inputs[2]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, Tensor | None]:
    needs_x, _, _, needs_bias = ctx.needs_input_grad
    (data,), rows = ctx.saved_tensors, grad.shape[-1]
    grad_x = grad @ decode(data, ctx.layout, rows).to(grad.dtype) if needs_x else None
    return grad_x, None, None, grad.reshape(-1, rows).sum(0) if needs_bias else None


_OPERANDS = "Tensor x, Tensor data, str layout, Tensor? bias"
_op = define(f"packed_linear({_OPERANDS}) -> Tensor", _compute, _fake, _save, _backward)
_rounded_op = define(
    f"rounded_linear({_OPERANDS}, int bits, bool symmetric, float scale, int zero_point) -> Tensor",
    _compute_rounded,
    _fake,
)
