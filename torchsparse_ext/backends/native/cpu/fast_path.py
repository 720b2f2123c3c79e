"""Sends an ordinary inference call straight to its kernel, without torch's dispatcher.

The dispatcher and the op's checks take several times as long as a small layer's kernel. Only a call
that is traced, profiled, differentiated, autocast or invalid needs them, and it is left to the op.
"""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import _C, Tensor, is_grad_enabled
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling
from torch.nn import Parameter
from torch.overrides import has_torch_function_unary

from ....formats import parse_layout
from ...dispatch import requested
from ...reference import packed as reference
from .. import extension
from .outputs import empty
from .packed import OptionalGrid, Product, linear, lookup, product

_FEW_ROWS = 64  # Python checks so many indices sooner than torch does


def _active_modes() -> tuple[Any, ...]:
    """Return whether each mode is on for which torch has no public test, or only a slower one."""
    return (
        forward_ad._current_level >= 0,
        _C._len_torch_dispatch_stack(),
        _C._are_functorch_transforms_active(),
        _C._is_tracing(),
        _C._is_any_autocast_enabled(),
    )


def _can_read_modes() -> bool:
    try:
        return bool(_active_modes()) and hasattr(profiler, "_is_profiler_enabled")
    except (AttributeError, TypeError):
        return False


# If a release of torch drops one of those private names, every call goes through the op.
_CAN_READ_MODES = _can_read_modes()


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
    return not (
        is_compiling()
        or type(x) is not Tensor
        or has_torch_function_unary(x)  # for a plain tensor, whether a function mode is on
        or not x.is_cpu
        or (x.requires_grad and is_grad_enabled())
        or x.layout is not torch.strided
        or x.is_nested
        or x.is_neg()
        or not _CAN_READ_MODES
        or any(_active_modes())
        or not x.data_ptr()  # autograd's tensors of zeros have no memory
        or extension.FAILURE
        or requested() not in (None, "native")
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
    """Return a few rows of a packed weight, or None for a call that needs the op."""
    if _needs_dispatcher(indices) or type(data) is not Tensor or not data.is_cpu:
        return None
    if indices.dtype is not torch.int64 or indices.numel() > _FEW_ROWS:
        return None
    layout, flat = parse_layout(key), indices.flatten()
    rows, cols = layout.encoding.rows, layout.encoding.cols
    if "lookup" not in layout.cpu_kernels or not all(0 <= row < rows for row in flat.tolist()):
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
