"""Writes the result of a product whose K may be split between programs, in the same launch.

With few tokens there are fewer output tiles than multiprocessors, and the idle ones' share of the
memory bandwidth is lost. So the second axis of the grid splits K. Each part writes its float32 sums
to a workspace, and then counts itself on its tile's counter. The part that arrives last adds up all
the parts, in order, so the result does not depend on which one that is. No program ever waits.

    parts      [tiles, parts, BLOCK_M, BLOCK_N]  float32
    counters   [tiles]                           int32, zero before and after each launch
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .configs import Config
from .floats import narrow, widen
from .launch import card, next_power_of_2, stream_reader

MIN_STEPS = 2  # of each part, or its pipeline never fills
MAX_PARTS = 16
MIN_TILE = 16 * 16  # the sums of one tensor-core instruction


@triton.jit
def own_steps(steps: tl.tensor) -> tl.tuple:
    """Return this program's range of the `steps` along K. It may be empty."""
    part, parts = tl.program_id(1), tl.num_programs(1)
    return steps * part // parts, steps * (part + 1) // parts


@triton.jit
def _store(
    y_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    total: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
) -> None:
    if bias_ptr is not None:
        total += widen(tl.load(bias_ptr + n, n < N, 0.0))[:, None]
    inside = (m < M)[None, :] & (n < N)[:, None]
    tl.store(y_ptr + m[None, :] * N + n[:, None], narrow(total, y_ptr.dtype.element_ty), inside)


@triton.jit
def store_sums(
    y_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # or None
    parts_ptr: tl.tensor,  # or None, if K is not split
    counters_ptr: tl.tensor,
    total: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
) -> None:
    """Write `total`, which is [n, m], to y[m, n], with the bias and the totals of other parts."""
    if parts_ptr is None:
        _store(y_ptr, bias_ptr, total, m, n, M, N)
    else:
        BLOCK_N: tl.constexpr = total.shape[0]
        BLOCK_M: tl.constexpr = total.shape[1]
        TILE: tl.constexpr = BLOCK_M * BLOCK_N
        tile, parts, has_token = tl.program_id(0), tl.num_programs(1), (m < M)[None, :]
        parts_ptr += tile * parts * TILE
        parts_ptr += tl.arange(0, BLOCK_M)[None, :] * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        tl.store(parts_ptr + tl.program_id(1) * TILE, total, has_token)
        # One thread counts. The barrier puts the other threads' stores ahead of its release.
        tl.debug_barrier()
        if tl.atomic_add(counters_ptr + tile, 1, sem="acq_rel", scope="gpu") == parts - 1:
            tl.store(counters_ptr + tile, 0)
            # Several loads are in flight at once. They bypass L1, which is not coherent.
            AT_ONCE: tl.constexpr = 4 if TILE <= 1024 else 2
            whole = tl.full(total.shape, 0.0, tl.float32)
            for first in range(0, parts, AT_ONCE):
                for i in tl.static_range(AT_ONCE):
                    is_read = has_token & (tl.full((1, 1), i, tl.int32) < parts - first)
                    at = parts_ptr + (first + i) * TILE
                    whole += tl.load(at, is_read, 0.0, cache_modifier=".cg")
            _store(y_ptr, bias_ptr, whole, m, n, M, N)


class Split(NamedTuple):
    grid: tuple[int, int]  # the tiles, and the parts of each
    workspace: Callable[[], tuple[Tensor | None, Tensor | None]]  # for one launch


def split(tiles: int, tile_size: int, steps: int, config: Config, device: torch.device) -> Split:
    """Divide `steps` along K into as many parts as fill the GPU."""
    wanted = config.occupancy * card(device).multiprocessors // max(tiles, 1)
    parts = max(1, min(wanted, steps // MIN_STEPS, MAX_PARTS))
    if parts == 1:
        return Split((tiles, 1), lambda: (None, None))
    sums, stream, kept = tiles * parts * tile_size, stream_reader(device), None

    def workspace() -> tuple[Tensor, Tensor]:
        nonlocal kept
        # Launches on one stream run in turn, so they can share a workspace. But another stream may
        # be recording a CUDA graph, which could be replayed anywhere, and must own its memory.
        if stream():
            return _new_workspace(sums, tiles, device)
        kept = kept or _shared_workspace(next_power_of_2(sums), device)
        return kept

    return Split((tiles, parts), workspace)


def _new_workspace(sums: int, tiles: int, device: torch.device) -> tuple[Tensor, Tensor]:
    parts = torch.empty(sums, dtype=torch.float32, device=device)
    return parts, torch.zeros(tiles, dtype=torch.int32, device=device)


@cache
def _shared_workspace(sums: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return _new_workspace(sums, sums // MIN_TILE, device)
