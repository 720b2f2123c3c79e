"""Packing a weight into a kernel's layout, and computing with it."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ....formats import Layout, Matrix, Panels, Rounding, Slices, parse_layout
from .. import extension
from ..extension import address, contiguous, cpu_kernels, dtype_code
from .outputs import empty
from .quantization import native_rounding, round_groups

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


def multiplies_integers(layout: Layout) -> bool:
    """Whether an input that is rounded stays in integers."""
    return type(layout) is Panels and layout.encoding.group_size <= _INTEGER_GROUPS_UP_TO


def linear(
    layout: Layout, data: Tensor, x: Tensor, bias: Tensor | None, rounding: Rounding | None = None
) -> Tensor:
    e, kernels = layout.encoding, cpu_kernels()
    kernel = kernels.panels_linear if type(layout) is Panels else kernels.slices_linear
    structs: tuple[Any, ...] = (geometry(layout.key),)
    if rounding is not None and multiplies_integers(layout):
        kernel, structs = kernels.integer_linear, (*structs, native_rounding(rounding))
    elif rounding is not None:
        x = round_groups(x, e.cols, rounding, None)
    x, bias = x.contiguous(), contiguous(bias)
    *batch, _ = x.shape
    y = empty(x, (*batch, e.rows))
    kernel(
        *structs, data.data_ptr(), x.data_ptr(), address(bias), dtype_code(x.dtype),
        x.numel() // e.cols, y.data_ptr(), torch.get_num_threads(),
    )  # fmt: skip
    return y


def lookup(layout: Layout, data: Tensor, indices: Tensor) -> Tensor:
    indices, e, kernels = indices.contiguous(), layout.encoding, cpu_kernels()
    out = empty(data, (len(indices), e.cols), e.dtype)
    (kernels.panels_lookup if type(layout) is Panels else kernels.slices_lookup)(
        geometry(layout.key), address(data), address(indices), len(indices), address(out),
        torch.get_num_threads(),
    )  # fmt: skip
    return out
