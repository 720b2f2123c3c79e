"""Finds the live tiles of a mask, which are those that hold at least one kept weight.

    mask, in tiles      live          lists: a count, then the live columns
    ## .. .# ..         1 0 1 0       2 | 0 2
    .. .. .. ..         0 0 0 0       0 |
    .. ## #. ##         0 1 1 1       3 | 1 2 3

A product loops over a list, as a counted loop is the only kind that Triton pipelines. The lists are
made anew on the device for each product, so they are never stale, even in a CUDA graph.
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats.bits import ceil_div
from .launch import KEPT_PLANS, Launch

LIST_BLOCK = 256


@triton.jit
def _find_live(
    mask_ptr: tl.tensor,  # [N, K]
    live_ptr: tl.tensor,  # [tiles of N, tiles of K]
    weight_ptr: tl.tensor,  # [N, K], or None
    masked_ptr: tl.tensor,  # [N, K], contiguous; only live tiles are written
    N: tl.tensor,
    K: tl.tensor,
    mask_strides: tl.tuple,
    weight_strides: tl.tuple,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tile, row_tiles = tl.program_id(0), (K + BLOCK_K - 1) // BLOCK_K
    n = (tile // row_tiles).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    k = (tile % row_tiles).to(tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    inside = (n < N) & (k < K)
    mask = tl.load(mask_ptr + n * mask_strides[0] + k * mask_strides[1], inside, 0)
    peak = tl.max(mask)
    tl.store(live_ptr + tile, peak != 0)
    if weight_ptr is not None:
        wanted = inside & (peak[None, None] != 0)
        weight = tl.load(weight_ptr + n * weight_strides[0] + k * weight_strides[1], wanted)
        masked = tl.where(mask != 0, weight, tl.zeros_like(weight))
        tl.store(masked_ptr + n * K + k, masked, wanted)


@triton.jit
def _list_live(
    live_ptr: tl.tensor, lists_ptr: tl.tensor, row_tiles: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """List the live columns of one row of tiles in each program."""
    live_ptr += tl.program_id(0) * row_tiles
    lists_ptr += tl.program_id(0) * (1 + row_tiles)
    count = 0
    for start in range(0, row_tiles, BLOCK):
        column = start + tl.arange(0, BLOCK)
        live = tl.load(live_ptr + column, column < row_tiles, 0).to(tl.int32)
        tl.store(lists_ptr + count + tl.cumsum(live, 0), column, live != 0)
        count += tl.sum(live, 0)
    tl.store(lists_ptr, count)


@lru_cache(KEPT_PLANS)
def _plan(
    kernel: Any, programs: int, device: torch.device, dtype: torch.dtype, *fixed: Any
) -> Launch:
    """Return one launch for each `dtype` that the kernel reads, as each is compiled apart."""
    return Launch(kernel, (programs,), device, *fixed)


def find_live(
    mask: Tensor, tile: tuple[int, int], weight: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return a byte for each tile and, given `weight`, a masked copy of its live tiles only."""
    live = mask.new_empty([*map(ceil_div, mask.shape, tile)], dtype=torch.uint8)
    masked, read = (None, mask) if weight is None else (weight.new_empty(weight.shape), weight)
    fixed = *mask.shape, mask.stride(), read.stride(), *tile
    _plan(_find_live, live.numel(), mask.device, read.dtype, *fixed)(mask, live, weight, masked)
    return live, masked


def list_live(live: Tensor) -> Tensor:
    rows, row_tiles = live.shape
    lists = live.new_empty(rows, 1 + row_tiles, dtype=torch.int32)
    _plan(_list_live, rows, live.device, live.dtype, row_tiles, LIST_BLOCK)(live, lists)
    return lists
