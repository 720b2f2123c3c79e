"""Group fake quantization on the default and full-range grids, equal to the reference's values.

x, mask and out are [rows, cols]; the arithmetic is float32. One program owns GROUPS groups, one to
each row of its tile. A group that fits the tile is read once and stays in registers; a wider one
is read in CHUNKS chunks for each pass, all but the first time from the cache.

Equality rests on three things that the interpreter cannot show, so tests read them off the PTX:
no division is approximate, no multiply is fused into an add unasked, and nothing flushes to zero.
"""

from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from ...formats.bits import ceil_div
from .floats import fma, narrow, saturate, widen
from .launch import KEPT_PLANS, Launch, next_power_of_2
from .operands import Operand

# Each thread holds 16 elements: wide enough for 16-byte loads of the mask, and few enough
# registers that a multiprocessor keeps several programs' loads in flight.
THREAD_ELEMENTS = 16
MIN_TILE, MAX_TILE = 2048, 8192

INFINITY = tl.constexpr(float("inf"))
INFINITY_BITS = tl.constexpr(0x7F800000)
LARGEST_SCALE_BITS = tl.constexpr(0x7F7F0000)


@triton.jit
def _round(x: tl.tensor) -> tl.tensor:
    """Round half to even, for |x| < 2^22: next to 1.5 * 2^23, floats are whole numbers."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def _round_scale_up(scale: tl.tensor) -> tl.tensor:
    bits = tl.minimum(scale.to(tl.int32, bitcast=True) & 0x7FFFFFFF, LARGEST_SCALE_BITS)
    return ((bits + 0xFFFF) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _divide(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return x / scale, correctly rounded wherever it is over 1/4. A scale of 0 counts as 1.

    `div_rn` on each element would take a reciprocal, a range check and a branch for each, and leave
    the kernel bound by arithmetic. Here a group shares one reciprocal, and one step on the exact
    remainder brings the quotient within 2^-44. That decides its rounding: a scale has 8 significant
    bits, so no quotient lies within 2^-34 of halfway between two floats.
    """
    boost = tl.where(scale < 2.0**-64, 2.0**64, 1.0)  # keeps the reciprocal and remainder in range
    x, scale = x * boost, tl.where(scale > 0, scale, 1.0) * boost
    reciprocal = tl.math.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    estimate = x * reciprocal
    return fma(fma(estimate, -scale, x), reciprocal, estimate)


@triton.jit
def _load(groups: tl.tuple, chunk: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Return one chunk of each group, zeroed where pruned or past the end, and its mask."""
    x_ptr, mask_ptr, start, width = groups
    column = chunk * BLOCK + tl.arange(0, BLOCK)[None, :]
    kept = column < width
    x = widen(tl.load(x_ptr + start + column, kept, 0.0))
    if mask_ptr is not None:
        kept = tl.load(mask_ptr + start + column, kept, 0) != 0
        x = tl.where(kept, x, 0.0)
    return x, kept


@triton.jit
def _chunk(groups: tl.tuple, first: tl.tuple, chunk: tl.tensor, CHUNKS: tl.constexpr) -> tl.tuple:
    if CHUNKS == 1:
        return first
    else:
        return _load(groups, chunk, first[0].shape[1])


@triton.jit
def _range(
    groups: tl.tuple, first: tl.tuple, SYMMETRIC: tl.constexpr, CHUNKS: tl.constexpr
) -> tl.tuple:
    """Return each group's range, widened to include zero. A NaN makes it reach infinity."""
    low = tl.full((first[0].shape[0], 1), 0.0, tl.float32)
    high = low
    for chunk in range(CHUNKS):
        x, _ = _chunk(groups, first, chunk, CHUNKS)
        if SYMMETRIC:  # as integers, which puts NaN on top; a reduction of floats would drop it
            peak = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
            high = tl.maximum(high, tl.minimum(peak, INFINITY_BITS).to(tl.float32, bitcast=True))
        else:
            x = tl.where(x == x, x, INFINITY)
            low = tl.minimum(low, tl.min(x, 1, keep_dims=True))
            high = tl.maximum(high, tl.max(x, 1, keep_dims=True))
    return low, high


@triton.jit
def _mean_above(
    groups: tl.tuple, cutoff: tl.tensor, BLOCK: tl.constexpr, CHUNKS: tl.constexpr
) -> tl.tensor:
    """Return the mean kept magnitude above `cutoff`, summed in float64 to hide the order."""
    total = tl.full(cutoff.shape, 0.0, tl.float64)
    count = tl.full(cutoff.shape, 0, tl.int32)
    for chunk in range(CHUNKS):
        x, kept = _load(groups, chunk, BLOCK)
        chosen = kept & (tl.abs(x) > cutoff)
        total += tl.sum(tl.where(chosen, tl.abs(x), 0.0).to(tl.float64), 1, keep_dims=True)
        count += tl.sum(chosen.to(tl.int32), 1, keep_dims=True)
    return (total / tl.maximum(count, 1).to(tl.float64)).to(tl.float32)


@triton.jit
def _uniform_grid(
    low: tl.tensor, high: tl.tensor, bits: tl.tensor, SYMMETRIC: tl.constexpr
) -> tl.tuple:
    """Return each group's scale, and its lowest and highest level."""
    if SYMMETRIC:
        top = tl.full(high.shape, (1 << bits - 1) - 1, tl.int32).to(tl.float32)
        return _round_scale_up(tl.math.div_rn(high, top)), -top, top
    else:
        top = tl.full(high.shape, (1 << bits) - 1, tl.int32).to(tl.float32)
        step = tl.math.div_rn(high - low, top)
        without_overflow = tl.math.div_rn(high, top) - tl.math.div_rn(low, top)
        scale = _round_scale_up(tl.where(step == INFINITY, without_overflow, step))
        zero = tl.minimum(_round(_divide(-low, scale)), top)
        return scale, -zero, top - zero


@triton.jit
def _extreme(groups: tl.tuple, first: tl.tuple, peak: tl.tensor, CHUNKS: tl.constexpr) -> tl.tensor:
    """Return each group's first value of magnitude `peak`. A column has room for a sign bit."""
    BLOCK: tl.constexpr = first[0].shape[1]
    found = tl.full(peak.shape, 0x7FFFFFFF, tl.int32)
    for chunk in range(CHUNKS):
        x, _ = _chunk(groups, first, chunk, CHUNKS)
        places = (chunk * BLOCK + tl.arange(0, BLOCK)[None, :]) * 2 + (x < 0).to(tl.int32)
        earliest = tl.min(tl.where(tl.abs(x) == peak, places, 0x7FFFFFFF), 1, keep_dims=True)
        found = tl.minimum(found, earliest)
    return tl.where(found & 1 != 0, -peak, peak)


@triton.jit
def _nearest_bfloat16(x: tl.tensor) -> tl.tensor:
    return widen(narrow(x, tl.bfloat16))


@triton.jit
def _full_range_scale(extreme: tl.tensor, bits: tl.tensor, IS_32: tl.constexpr) -> tl.tensor:
    """Return the signed scale of reference/full_range.py. `IS_32` is whether groups are of 32."""
    shrink = tl.full(extreme.shape, 128 - bits << 23, tl.int32).to(tl.float32, bitcast=True)
    scale = -extreme * shrink
    if IS_32:  # from 2^-16 on, every bfloat16 is a multiple of float16's 2^-24
        scale = _nearest_bfloat16(tl.clamp(scale, -65280.0, 65280.0))
        scale = tl.where(tl.abs(scale) < 2.0**-16, _round(scale * 2.0**24) * 2.0**-24, scale)
    return _nearest_bfloat16(scale)


@triton.jit
def _store(
    out_ptr: tl.tensor, groups: tl.tuple, chunk: tl.tensor, values: tl.tensor, kept: tl.tensor
) -> None:
    _, _, start, width = groups
    column = chunk * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    values = saturate(tl.where(kept, values, 0.0), out_ptr.dtype.element_ty)
    tl.store(out_ptr + start + column, values, column < width)


@triton.jit(do_not_specialize=["bits", "count"])
def _fake_quantize(
    x_ptr: tl.tensor,
    mask_ptr: tl.tensor,  # or None
    out_ptr: tl.tensor,
    bits: tl.tensor,  # a number, or a pointer to one
    count: tl.tensor,
    row_groups: tl.tensor,
    cols: tl.tensor,
    group_size: tl.tensor,
    SYMMETRIC: tl.constexpr,
    FULL_RANGE: tl.constexpr,
    IS_32: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    if bits.dtype.is_ptr():
        bits = tl.load(bits).to(tl.int32)
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    column = group % row_groups * group_size
    # Not tl.where, across which Triton 3.9 forgets that 16 divides this, and loads one by one.
    width = tl.minimum(cols - column, group_size).to(tl.int32) * (group < count)
    groups = (x_ptr, mask_ptr, group // row_groups * cols + column, width)
    first = _load(groups, 0, BLOCK)

    if bits == 0:
        for chunk in range(CHUNKS):
            x, _ = _chunk(groups, first, chunk, CHUNKS)
            at = chunk * BLOCK + tl.arange(0, BLOCK)[None, :]
            tl.store(out_ptr + groups[2] + at, narrow(x, out_ptr.dtype.element_ty), at < width)
        return

    low, high = _range(groups, first, SYMMETRIC, CHUNKS)
    nan_or_zero = tl.where(tl.maximum(high, -low) == INFINITY, float("nan"), 0.0)
    if FULL_RANGE:
        scale = _full_range_scale(_extreme(groups, first, high, CHUNKS), bits, IS_32)
        half = tl.full(high.shape, 1 << bits - 1, tl.int32).to(tl.float32)
        for chunk in range(CHUNKS):
            x, kept = _chunk(groups, first, chunk, CHUNKS)
            level = _round(_divide(tl.where(scale < 0, -x, x), tl.abs(scale)))
            level = tl.clamp(level, -half, half - 1)
            _store(out_ptr, groups, chunk, level * (scale + nan_or_zero), kept)
    elif SYMMETRIC and bits <= 2:
        # Half a tile at a time, from the cache, or its float64 sets every branch's register count.
        HALF: tl.constexpr = BLOCK // 2
        cutoff = tl.full(high.shape, -1.0, tl.float32)
        if bits == 2:
            cutoff = 0.7 * _mean_above(groups, cutoff, HALF, 2 * CHUNKS)
        scale = _round_scale_up(_mean_above(groups, cutoff, HALF, 2 * CHUNKS))
        for chunk in range(2 * CHUNKS):
            x, kept = _load(groups, chunk, HALF)
            level = tl.where(tl.abs(x) > tl.maximum(cutoff, 0.0), tl.where(x < 0, -1.0, 1.0), 0.0)
            _store(out_ptr, groups, chunk, level * (scale + nan_or_zero), kept)
    else:
        scale, lowest, highest = _uniform_grid(low, high, bits, SYMMETRIC)
        for chunk in range(CHUNKS):
            x, kept = _chunk(groups, first, chunk, CHUNKS)
            level = _round(_divide(x, scale))
            if not SYMMETRIC:  # only rounding the zero point can push a level out of range
                level = tl.clamp(level, lowest, highest)
            _store(out_ptr, groups, chunk, level * (scale + nan_or_zero), kept)


@lru_cache(KEPT_PLANS)
def _plan(
    x: Operand, has_mask: bool, bits: int | None, group_size: int, grid: tuple[bool, bool, bool]
) -> Launch:
    """`bits` is None if a tensor holds it. `grid` is SYMMETRIC, FULL_RANGE and IS_32."""
    rows, cols = x.shape
    if cols % group_size == 0:  # then each group is a row, and the kernel's divisions fold away
        rows, cols = rows * (cols // group_size), group_size
    row_groups = ceil_div(cols, group_size)
    block = min(max(next_power_of_2(group_size), 2), MAX_TILE)
    tile = max(block, MIN_TILE)
    return Launch(
        _fake_quantize, (ceil_div(rows * row_groups, tile // block),), x.device,
        *([] if bits is None else [bits]), rows * row_groups, row_groups, cols, group_size,
        *grid, tile // block, block, ceil_div(group_size, block),
        num_warps=tile // (32 * THREAD_ELEMENTS), enable_fp_fusion=False,
    )  # fmt: skip


def _run(
    x: Tensor, bits: int | Tensor, size: int, grid: tuple[bool, bool, bool], mask: Tensor | None
) -> Tensor:
    out, mask = x.new_empty(x.shape), None if mask is None else mask.contiguous()
    number, pointer = (None, [bits]) if isinstance(bits, Tensor) else (bits, [])
    _plan(Operand.of(x), mask is not None, number, size, grid)(x.contiguous(), mask, out, *pointer)
    return out


def fake_quantize(
    x: Tensor, bits: int | Tensor, group_size: int, symmetric: bool, mask: Tensor | None
) -> Tensor:
    return _run(x, bits, group_size, (symmetric, False, False), mask)


def full_range_fake_quantize(
    x: Tensor, bits: int | Tensor, group_size: int | None, mask: Tensor | None
) -> Tensor:
    size = min(group_size or x.shape[1], x.shape[1])
    return _run(x, bits, size, (True, True, group_size == 32), mask)
