"""A linear layer's product with a packed weight."""

from typing import Any

from torch import Tensor

from .. import backends
from ..formats import parse_layout
from ._checks import KERNEL_DTYPES, autocast_dtype, check_companion, check_dtype, check_features
from ._library import define
from ._packed_lookup import check_buffer, decode
from ._packed_weight import PackedWeight


def packed_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with the `packed_weight` of a packed layer. Follows autocast.

    Gradients reach `x` and `bias`, through a decoded weight; the weight itself is fixed.
    """
    if dtype := autocast_dtype(x):
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    elif x.dtype != weight.dtype:
        check_dtype("packed_linear", "the input, like the layer,", x, (weight.dtype,))
    return _op(x, weight.data, weight.layout, bias)


def _fake(x: Tensor, data: Tensor, layout: str, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], parse_layout(layout).encoding.rows)


def _compute(x: Tensor, data: Tensor, key: str, bias: Tensor | None) -> Tensor:
    layout = parse_layout(key)
    check_dtype("packed_linear", "x", x, KERNEL_DTYPES)
    check_features("packed_linear", x, layout.encoding.cols)
    check_companion("packed_linear", "bias", bias, x.dtype, (layout.encoding.rows,), x)
    check_buffer("packed_linear", data, layout, x)
    return backends.run(f"{layout.name}.linear", x.device, layout, data, x, bias)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.layout = inputs[2]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, Tensor | None]:
    needs_x, _, _, needs_bias = ctx.needs_input_grad
    (data,), rows = ctx.saved_tensors, grad.shape[-1]
    grad_x = grad @ decode(data, ctx.layout, rows).to(grad.dtype) if needs_x else None
    return grad_x, None, None, grad.reshape(-1, rows).sum(0) if needs_bias else None


_op = define(
    "packed_linear(Tensor x, Tensor data, str layout, Tensor? bias) -> Tensor",
    _compute,
    _fake,
    _save,
    _backward,
)
