"""Writes and adds up the results of a product whose K may be split between programs.

With few tokens there are fewer output tiles than multiprocessors, and the idle ones' share of the
memory bandwidth is lost. So the second axis of the grid splits K: each part writes float32 sums to
its own [M, N], and a second kernel adds them in order. Atomics would save that launch, but give
other bits on every run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats.bits import ceil_div
from .configs import Config
from .floats import narrow, widen
from .launch import card, launch

MIN_STEPS = 2  # of each part, or its pipeline never fills
MAX_PARTS = 16
BLOCK = 512


@triton.jit
def own_steps(steps: tl.tensor) -> tl.tuple:
    """Return this program's range of the `steps` along K. It may be empty."""
    part, parts = tl.program_id(1), tl.num_programs(1)
    return steps * part // parts, steps * (part + 1) // parts


@triton.jit
def store_part(
    out_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # or None
    total: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
) -> None:
    """Write `total`, which is [n, m], to out[part, m, n]. The first part adds the bias."""
    part = tl.program_id(1)
    if bias_ptr is not None:
        total += widen(tl.load(bias_ptr + n, (n < N) & (part[None] == 0), 0.0))[:, None]
    at = (part.to(tl.int64) * M + m)[None, :] * N + n[:, None]
    inside = (m < M)[None, :] & (n < N)[:, None]
    tl.store(out_ptr + at, narrow(total, out_ptr.dtype.element_ty), inside)


@triton.jit
def _add_parts(
    parts_ptr: tl.tensor,
    y_ptr: tl.tensor,
    count: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(parts_ptr + at, at < count)
    for part in tl.static_range(1, PARTS):  # unrolled, so that all the loads are in flight at once
        total += tl.load(parts_ptr + part * count + at, at < count)
    tl.store(y_ptr + at, narrow(total, y_ptr.dtype.element_ty), at < count)


def new_parts(x: Tensor, rows: int, tiles: int, steps: int, config: Config) -> Tensor:
    """Allocate the kernel's output, [parts, M, N]. A single part is the result itself."""
    wanted = config.occupancy * card(x.device).multiprocessors // max(tiles, 1)
    parts = max(1, min(wanted, steps // MIN_STEPS, MAX_PARTS))
    return x.new_empty(parts, len(x), rows, dtype=x.dtype if parts == 1 else torch.float32)


def add_parts(parts: Tensor, dtype: torch.dtype) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    y = parts.new_empty(parts.shape[1:], dtype=dtype)
    launch(_add_parts, (ceil_div(y.numel(), BLOCK),), parts, y, y.numel(), len(parts), BLOCK)
    return y
