"""Sends an ordinary inference call straight to its CPU kernel, and leaves any other to the op."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import profiler
from torch.nn import Parameter

from ....formats import parse_layout
from ...dispatch import requested
from ...modes import is_plain_call
from ...reference import packed as reference
from .. import extension
from .outputs import empty
from .packed import OptionalGrid, Product, linear, lookup, product

_FEW_ROWS = 64  # Python checks so many indices sooner than torch does


@lru_cache(maxsize=1024)
def _prepare(key: str, grid: OptionalGrid, isa: str) -> tuple[int, int, torch.dtype, Product]:
    """Return a layout's rows, columns and dtype, and the product that the op would run."""
    layout = parse_layout(key)
    if layout.linear:
        multiply: Product = partial(linear, layout, grid=grid)
    elif layout.cpu_kernels:
        multiply = product(key, grid, isa)
    elif grid:
        multiply = partial(reference.rounded_linear, layout, grid=grid)
    else:
        multiply = partial(reference.linear, layout)
    return layout.encoding.rows, layout.encoding.cols, layout.encoding.dtype, multiply


def is_plain_inference(x: Any) -> bool:
    """Return whether a CPU kernel may be called on `x` with no op around it, profilers aside."""
    return (
        is_plain_call(x)
        and x.is_cpu
        and x.data_ptr() != 0  # autograd's tensors of zeros have no memory
        and not extension.FAILURE
        and requested() in (None, "native")
    )


def _needs_dispatcher(x: Tensor) -> bool:
    return not is_plain_inference(x) or profiler._is_profiler_enabled


def try_linear(
    key: str, data: Any, x: Tensor, bias: Tensor | None, grid: OptionalGrid
) -> Tensor | None:
    """Return the product with a packed weight, or None for a call that needs the op."""
    if _needs_dispatcher(x) or type(data) is not Tensor or not data.is_cpu:
        return None
    rows, cols, dtype, multiply = _prepare(key, grid, extension.chosen_isa())
    if x.dtype is not dtype or not (shape := x.shape) or shape[-1] != cols:
        return None
    if bias is not None and not (
        type(bias) in (Parameter, Tensor)
        and bias.is_cpu
        and bias.dtype is dtype
        and bias.shape == (rows,)
        and not (is_grad_enabled() and bias.requires_grad)
    ):
        return None
    return multiply(data, x, bias)


def try_lookup(key: str, data: Any, indices: Tensor) -> Tensor | None:
    """Return rows of a packed weight, or None for a call that needs the op."""
    if _needs_dispatcher(indices) or type(data) is not Tensor or not data.is_cpu:
        return None
    if indices.dtype is not torch.int64 or not indices.numel():
        return None
    layout, flat = parse_layout(key), indices.flatten()
    rows, cols = layout.encoding.rows, layout.encoding.cols
    checked = flat.tolist() if len(flat) <= _FEW_ROWS else map(int, flat.aminmax())
    if "lookup" not in layout.cpu_kernels or not all(0 <= row < rows for row in checked):
        return None
    return lookup(layout, data, flat).view(*indices.shape, cols)


def move_channels(images: Tensor, to_last: bool) -> Tensor:
    """Turn [..., C, H, W] into [..., H, W, C] or back: as a copy if that is fast, else a view."""
    moved = images.movedim(-3, -1) if to_last else images.movedim(-1, -3)
    if _needs_dispatcher(images) or images.dtype not in extension.DTYPE_CODES:
        return moved
    if moved.is_contiguous() or not images.is_contiguous():
        return moved
    first, second, third = images.shape[-3:]
    rows, cols = (first, second * third) if to_last else (first * second, third)
    out, dtype = empty(images, moved.shape), extension.dtype_code(images.dtype)
    count = images.numel() // (rows * cols)
    extension.call_kernel("transpose_matrices", images, dtype, count, rows, cols, out)
    return out
