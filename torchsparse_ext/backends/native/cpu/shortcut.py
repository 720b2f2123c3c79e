"""The way of an ordinary inference call into a packed kernel, around torch's dispatcher.

The dispatcher and the op's checks take several times as long as a small layer's kernel. They matter
only to a call that is watched, differentiated, autocast or wrong, and this turns those away.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling
from torch.nn import Parameter

from ....formats import Panels, Plain, Rounding, parse_layout
from ...dispatch import requested
from .. import extension
from .outputs import HUGE_PAGES_FROM
from .packed import geometry, linear

_C = torch._C


class _Call(NamedTuple):
    """All that follows from a layout. A plain one has no kernel."""

    rows: int
    cols: int
    dtype: torch.dtype
    dtype_code: int
    kernel: Callable[..., None] | None
    geometry: Any


@lru_cache(maxsize=1024)
def _prepare(key: str, isa: str) -> _Call:
    layout, kernels = parse_layout(key), extension.builds()[isa]
    e = layout.encoding
    sizes = (e.rows, e.cols, e.dtype, extension.dtype_code(e.dtype))
    if type(layout) is Plain:
        return _Call(*sizes, None, None)
    kernel = kernels.panels_linear if type(layout) is Panels else kernels.slices_linear
    return _Call(*sizes, kernel, geometry(key))


def try_linear(
    key: str, data: Any, x: Tensor, bias: Tensor | None, rounding: Rounding | None
) -> Tensor | None:
    """The product, or None for a call that needs the op."""
    if (
        is_compiling()
        or type(x) is not Tensor
        or type(data) is not Tensor
        or not (x.is_cpu and data.is_cpu)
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
    ):
        return None
    rows, cols, dtype, dtype_code, kernel, struct = _prepare(key, extension.chosen_isa())
    shape = [*x.shape]
    if x.dtype is not dtype or not shape or shape[-1] != cols:
        return None
    if bias is not None and not (
        type(bias) in (Parameter, Tensor)
        and bias.is_cpu
        and bias.dtype is dtype
        and bias.shape == (rows,)
        and bias.is_contiguous()
    ):
        return None
    if _C.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return None

    if kernel is None:
        weight = data.view(dtype).as_strided((rows, cols), (cols, 1))
        return None if rounding else _C._nn.linear(x, weight, bias).contiguous()
    tokens = x.numel() // cols
    if rounding or 4 * tokens * rows >= HUGE_PAGES_FROM:
        return linear(parse_layout(key), data, x, bias, rounding)
    shape[-1] = rows
    x, y = x.contiguous(), x.new_empty(shape)
    kernel(
        struct, data.data_ptr(), x.data_ptr(), 0 if bias is None else bias.data_ptr(), dtype_code,
        tokens, y.data_ptr(), torch.get_num_threads(),
    )  # fmt: skip
    return y
