"""Packing a weight into a kernel's layout, and computing with it."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ....formats import GridParams, KernelLayout, Matrix, Panels, Slices, parse_layout
from .. import extension
from ..extension import DTYPE_CODES, address, cpu_kernels, dtype_code
from .outputs import empty, on_huge_pages
from .quantization import native_rounding, round_groups

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # of the buffer, x and the bias

# The sum of a longer group could overflow 32 bits.
_INTEGER_GROUPS_UP_TO = 32768


@lru_cache(maxsize=1024)
def geometry(key: str) -> Any:
    """A layout as the struct that the kernels take."""
    layout, native = parse_layout(key), extension.module
    e, offsets = layout.encoding, dict(layout.offsets)
    zero_code = -1 if e.zero_code is None else e.zero_code
    encoding = native.Encoding(
        e.rows, e.cols, e.group_size, e.code_bits, zero_code, dtype_code(e.dtype)
    )
    end = offsets.pop("end")
    if isinstance(layout, Slices):
        sizes = (layout.panels, layout.panel_rows, layout.tiles, layout.tile_groups)
        return native.Slices(encoding, *sizes, layout.block_height, columns=end, **offsets)
    assert isinstance(layout, Panels)
    sizes = (layout.panels, e.groups, layout.group_words, layout.row_words)
    return native.Panels(encoding, *sizes, **offsets)


def fill_slices(layout: Slices, bitmask: Tensor, matrix: Matrix | None) -> tuple[Tensor, int]:
    """The buffer of a sparse `matrix`, or without one the pattern of `bitmask`; and its steps."""
    struct, threads = geometry(layout.key), torch.get_num_threads()
    plan = layout.new_buffer(0, bitmask.device)
    steps = cpu_kernels().plan_slices(struct, address(bitmask), address(plan), threads)
    data = layout.new_buffer(steps, bitmask.device, with_values=matrix is not None)
    data[: len(plan)] = plan
    arrays = (matrix.values, matrix.scales, matrix.zero_points) if matrix else (None,) * 3
    cpu_kernels().fill_slices(
        struct, address(bitmask), *map(address, arrays), address(data), threads
    )
    return data, steps


def pack_slices(layout: Slices, matrix: Matrix) -> Tensor:
    matrix = matrix.sparse()
    assert matrix.bitmask is not None
    return fill_slices(layout, matrix.bitmask, matrix)[0]


def pack_panels(layout: Panels, matrix: Matrix) -> Tensor:
    matrix = matrix.dense()
    data = matrix.values.new_zeros(layout.offsets["end"])
    cpu_kernels().fill_panels(
        geometry(layout.key), address(matrix.values), address(matrix.scales),
        address(matrix.zero_points), address(data), torch.get_num_threads(),
    )  # fmt: skip
    return data


@lru_cache(maxsize=1024)
def product(key: str, rounding: GridParams | None, isa: str) -> Product:
    """A layout's product as a function of checked tensors, with its kernel chosen once."""
    layout, kernels = parse_layout(key), extension.builds()[isa]
    e, is_dense = layout.encoding, type(layout) is Panels
    rows, cols = e.rows, e.cols
    if rounding is not None and is_dense and e.group_size <= _INTEGER_GROUPS_UP_TO:
        kernel = partial(kernels.integer_linear, geometry(key), native_rounding(rounding))
        rounding = None  # the kernel does it
    else:
        in_floats = kernels.panels_linear if is_dense else kernels.slices_linear
        kernel = partial(in_floats, geometry(key))

    def multiply(data: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        x = x.contiguous() if rounding is None else round_groups(x, cols, rounding, None)
        bias = None if bias is None else bias.contiguous()
        *batch, _ = x.shape
        y = on_huge_pages(x.new_empty(*batch, rows))
        kernel(
            data.data_ptr(), x.data_ptr(), 0 if bias is None else bias.data_ptr(),
            DTYPE_CODES[x.dtype], x.numel() // cols, y.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
        return y

    return multiply


def linear(
    layout: KernelLayout,
    data: Tensor,
    x: Tensor,
    bias: Tensor | None,
    rounding: GridParams | None = None,
) -> Tensor:
    return product(layout.key, rounding, extension.chosen_isa())(data, x, bias)


def lookup(layout: KernelLayout, data: Tensor, indices: Tensor) -> Tensor:
    indices, e, kernels = indices.contiguous(), layout.encoding, cpu_kernels()
    out = empty(data, (len(indices), e.cols), e.dtype)
    kernel = kernels.panels_lookup if type(layout) is Panels else kernels.slices_lookup
    kernel(
        geometry(layout.key), address(data), address(indices), len(indices), address(out),
        torch.get_num_threads(),
    )  # fmt: skip
    return out
