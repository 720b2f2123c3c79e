"""Quantizes to the default and full-range grids."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ....formats import Encoding, GridParams, Matrix
from ...reference.full_range import GGUF_GROUP_SIZE
from .. import extension
from ..extension import address, call_kernel, contiguous, cpu_kernels, dtype_code
from .masks import apply_mask
from .outputs import empty


@lru_cache(maxsize=1024)
def native_grid(grid: GridParams) -> Any:
    return extension.module.GridParams(*grid)


def round_groups(x: Tensor, group_size: int, grid: GridParams, mask: Tensor | None) -> Tensor:
    x, mask, out, cols = x.contiguous(), contiguous(mask), empty(x, x.shape), x.shape[-1]
    cpu_kernels().fake_quantize(
        address(x), dtype_code(x.dtype), address(mask), x.numel() // cols, cols, group_size,
        native_grid(grid), address(out), torch.get_num_threads(),
    )  # fmt: skip
    return out


def fake_quantize(
    x: Tensor, bits: int | Tensor, group_size: int, symmetric: bool, mask: Tensor | None
) -> Tensor:
    if not (bits := int(bits)):
        return _masked_copy(x, mask)
    return round_groups(x, group_size, GridParams(bits, symmetric), mask)


def quantize(x: Tensor, encoding: Encoding, mask: Tensor | None) -> Matrix:
    e, x, mask = encoding, x.contiguous(), contiguous(mask)
    assert e.bits is not None
    codes = empty(x, x.shape, torch.uint8)
    scales = x.new_empty(e.rows, e.groups, dtype=torch.bfloat16)
    zero_points = None if e.symmetric else codes.new_empty(e.rows, e.groups)
    grid, dtype = native_grid(GridParams(e.bits, e.symmetric)), dtype_code(x.dtype)
    call_kernel(
        "quantize", x, dtype, mask, *x.shape, e.group_size, grid, codes, scales, zero_points
    )
    return Matrix(e, codes, scales, zero_points)


def full_range_fake_quantize(
    x: Tensor, bits: int | Tensor, group_size: int | None, mask: Tensor | None
) -> Tensor:
    if not (bits := int(bits)):
        return _masked_copy(x, mask)
    x, mask, out = x.contiguous(), contiguous(mask), empty(x, x.shape)
    grid = _group_size(x, group_size), bits, group_size == GGUF_GROUP_SIZE
    call_kernel("full_range_fake_quantize", x, dtype_code(x.dtype), mask, *x.shape, *grid, out)
    return out


def full_range_quantize(
    x: Tensor, bits: int, group_size: int | None, mask: Tensor | None
) -> Matrix:
    x, mask, (rows, cols) = x.contiguous(), contiguous(mask), x.shape
    e = Encoding(rows, cols, x.dtype, bits, _group_size(x, group_size))
    codes, scales = empty(x, x.shape, torch.uint8), empty(x, (rows, e.groups), torch.bfloat16)
    grid = e.group_size, bits, group_size == GGUF_GROUP_SIZE
    call_kernel("full_range_quantize", x, dtype_code(x.dtype), mask, *x.shape, *grid, codes, scales)
    return Matrix(e, codes, scales)


def _group_size(x: Tensor, wanted: int | None) -> int:
    return min(wanted or x.shape[1], x.shape[1])


def _masked_copy(x: Tensor, mask: Tensor | None) -> Tensor:
    return empty(x, x.shape).copy_(x) if mask is None else apply_mask(x, mask)
