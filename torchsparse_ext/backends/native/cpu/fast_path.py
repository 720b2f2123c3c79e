"""The way of an ordinary inference call into a kernel, around torch's dispatcher.

The dispatcher and the op's checks take several times as long as a small layer's kernel. They matter
only to a call that is watched, differentiated, autocast or wrong, and this turns those away.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling
from torch.nn import Parameter

from ....formats import GridParams, Plain, parse_layout
from ...dispatch import requested
from .. import extension
from .outputs import empty
from .packed import Product, product

_C = torch._C


@lru_cache(maxsize=1024)
def _prepare(
    key: str, rounding: GridParams | None, isa: str
) -> tuple[int, int, torch.dtype, Product | None]:
    """A layout's rows, columns and dtype, and its product unless that needs the op."""
    layout = parse_layout(key)
    rows, cols, dtype = layout.encoding.rows, layout.encoding.cols, layout.encoding.dtype
    if type(layout) is not Plain:
        return rows, cols, dtype, product(key, rounding, isa)

    def by_blas(data: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = data.view(dtype).as_strided((rows, cols), (cols, 1))
        return _C._nn.linear(x, weight, bias).contiguous()

    return rows, cols, dtype, None if rounding else by_blas


def _needs_dispatcher(x: Tensor) -> bool:
    return bool(
        is_compiling()
        or type(x) is not Tensor
        or not x.is_cpu
        or (x.requires_grad and _C.is_grad_enabled())
        or x.layout is not torch.strided
        or x.is_nested
        or x.is_neg()
        or x._is_zerotensor()
        or profiler._is_profiler_enabled
        or _C._is_torch_function_mode_enabled()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._is_any_autocast_enabled()
        or _C._is_tracing()
        or extension.FAILURE
        or requested() not in (None, "native")
    )


def try_linear(
    key: str, data: Any, x: Tensor, bias: Tensor | None, rounding: GridParams | None
) -> Tensor | None:
    """The product, or None for a call that needs the op."""
    if _needs_dispatcher(x) or type(data) is not Tensor or not data.is_cpu:
        return None
    rows, cols, dtype, multiply = _prepare(key, rounding, extension.chosen_isa())
    if multiply is None or x.dtype is not dtype or not (shape := x.shape) or shape[-1] != cols:
        return None
    if bias is not None and not (
        type(bias) in (Parameter, Tensor)
        and bias.is_cpu
        and bias.dtype is dtype
        and bias.shape == (rows,)
        and not (_C.is_grad_enabled() and bias.requires_grad)
    ):
        return None
    return multiply(data, x, bias)


def move_channels(images: Tensor, to_last: bool) -> Tensor:
    """[..., C, H, W] as [..., H, W, C], or back: a contiguous copy if that is fast, else a view."""
    moved = images.movedim(-3, -1) if to_last else images.movedim(-1, -3)
    if _needs_dispatcher(images) or images.dtype not in extension.DTYPE_CODES:
        return moved
    if moved.is_contiguous() or not images.is_contiguous():
        return moved
    first, second, third = images.shape[-3:]
    rows, cols = (first, second * third) if to_last else (first * second, third)
    out = empty(images, moved.shape)
    extension.cpu_kernels().transpose_matrices(
        images.data_ptr(), extension.dtype_code(images.dtype), images.numel() // (rows * cols),
        rows, cols, out.data_ptr(), torch.get_num_threads(),
    )  # fmt: skip
    return out
