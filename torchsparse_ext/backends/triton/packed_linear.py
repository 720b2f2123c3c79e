"""y[M, N] = x[M, K] @ weight[N, K]^T + bias for 4- or 8-bit codes in panels, summed in float32.

One program owns a tile of y, or one part of its sum, and computes it transposed, as in
masked_matmul.py. A step covers one group, or one chunk of a wide group. Its levels (code - zero
point) are small whole numbers, exact in every dtype, so they go to the tensor cores unscaled, and
the scale multiplies the step's [N, M] sums instead of its [N, K] weights.

For a stack of experts, N is one expert's rows. A tile then has one token, and reads its expert.
"""

from collections.abc import Callable
from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from ...formats import Panels
from ...formats.bits import ceil_div
from .configs import Config
from .floats import dot, narrow, subtract, widen
from .launch import (
    ALIGNMENT,
    KEPT_PLANS,
    MIN_DEPTH,
    Launch,
    narrow_depth,
    next_power_of_2,
    pipeline,
)
from .operands import Operand
from .panels import HEIGHT, buffer_offsets, row_start, split_buffer
from .split_k import own_steps, split, store_sums
from .tile_order import own_tile


@triton.jit
def _by_row(tile: tl.tensor) -> tl.tensor:
    """View stored bytes [panels, words, HEIGHT * 4] as [rows, words * 4], moving no data."""
    panels: tl.constexpr = tile.shape[0]
    words: tl.constexpr = tile.shape[1]
    by_word = tile.reshape(panels, words, HEIGHT, 4)
    return by_word.permute(0, 2, 1, 3).reshape(panels * HEIGHT, words * 4)


@triton.jit
def _nibbles(pairs: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    """Spread [N, K / 2] bytes to [N, K] of 16-bit EXPONENT | code, in two instructions a pair."""
    halves = pairs.to(tl.uint32) * 0x1001 & 0x000F000F | EXPONENT * 0x10001
    return tl.interleave(halves.to(tl.uint16), (halves >> 16).to(tl.uint16))


@triton.jit
def _levels(
    packed: tl.tensor, zero: tl.tensor, CODE_BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Decode rows of bytes to [N, K] of code - zero point.

    Converting an integer to a float takes a slow unit. Instead a code is written under the exponent
    at which floats count in ones, which gives 2^p + code, and 2^p + zero point is subtracted.

    Only while all of this derives from loads and constants does Triton do it in the tensor cores'
    own registers. One `arange` of shifts, and every decoded tile goes through shared memory.
    """
    if dtype == tl.float32 or (dtype == tl.bfloat16 and CODE_BITS == 8):  # bfloat16's p is only 7
        codes = packed if CODE_BITS == 8 else _nibbles(packed, 0)
        biased = (codes.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True)
        return narrow(biased - (zero + 2.0**23), dtype)
    else:
        EXPONENT: tl.constexpr = 0x6400 if dtype == tl.float16 else 0x4300
        biased = packed.to(tl.uint16) | EXPONENT if CODE_BITS == 8 else _nibbles(packed, EXPONENT)
        biased_zero = narrow(zero + 2.0**dtype.fp_mantissa_width, dtype)
        return subtract(biased.to(dtype, bitcast=True), biased_zero)


@triton.jit(do_not_specialize=["M"])
def _packed_linear(
    data_ptr: tl.tensor,
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # or None
    chosen_ptr: tl.tensor,  # each token's expert, or None
    y_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    scales_at: tl.tensor,
    zero_points_at: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    groups: tl.tensor,
    row_words: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    CODE_BITS: tl.constexpr,
    ZERO_CODE: tl.constexpr,  # None where each group has its own
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    CODES: tl.constexpr = 32 // CODE_BITS
    GROUP_WORDS: tl.constexpr = (GROUP_SIZE + CODES - 1) // CODES
    CHUNKS: tl.constexpr = (GROUP_SIZE + BLOCK_K - 1) // BLOCK_K
    PANELS: tl.constexpr = BLOCK_N // HEIGHT
    _, scales_ptr, zero_points_ptr = split_buffer(data_ptr, scales_at, zero_points_at)

    TOKENS: tl.constexpr = BLOCK_M if chosen_ptr is None else 1
    tile_m, tile_n = own_tile(M, N, TOKENS, BLOCK_N)
    m = tile_m.to(tl.int64) * TOKENS + tl.arange(0, BLOCK_M)
    if chosen_ptr is not None:
        M, earlier_rows = tile_m + 1, tl.load(chosen_ptr + tile_m) * N
        data_ptr += earlier_rows * row_words * 4
        scales_ptr += earlier_rows * groups
        zero_points_ptr += earlier_rows * groups
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    x_ptr += k[:, None] + m[None, :] * K
    scales_ptr += row_start(n, groups)
    zero_points_ptr += row_start(n, groups)[:, None]
    # The codes are read as bytes, because a byte's two codes are adjacent in an MMA register.
    panel = tile_n.to(tl.int64) * PANELS + tl.arange(0, PANELS)[:, None, None]
    w = tl.arange(0, BLOCK_K // CODES)[None, :, None]
    data_ptr += (panel * row_words + w) * (HEIGHT * 4) + tl.arange(0, HEIGHT * 4)[None, None, :]

    first, last = own_steps(groups * CHUNKS)
    # Scales are too narrow for the asynchronous copies that prefetch x and the codes.
    next_scale = tl.load(scales_ptr + first // CHUNKS * HEIGHT, n < N, 0.0)
    total = tl.full((BLOCK_N, BLOCK_M), 0.0, tl.float32)
    for step in range(first, last):
        scale, next_group = next_scale, tl.minimum((step + 1) // CHUNKS, groups - 1)
        next_scale = tl.load(scales_ptr + next_group * HEIGHT, n < N, 0.0)

        group, within = step // CHUNKS, step % CHUNKS * BLOCK_K
        column, word = group * GROUP_SIZE + within, group * GROUP_WORDS + within // CODES
        # Past its group's end x reads as zero, so whatever codes lie there add nothing.
        in_group = k < tl.minimum(GROUP_SIZE - within, K - column)
        x = tl.load(x_ptr + column, in_group[:, None] & (m < M)[None, :], 0.0)
        in_words = (panel * HEIGHT < N) & (w < row_words - word)
        packed = _by_row(tl.load(data_ptr + word * (HEIGHT * 4), in_words, 0))
        if ZERO_CODE is None:
            zero = tl.load(zero_points_ptr + group * HEIGHT, (n < N)[:, None], 0).to(tl.float32)
        else:
            zero = tl.full((1, 1), ZERO_CODE, tl.float32)
        total += dot(_levels(packed, zero, CODE_BITS, x.dtype), x, None) * widen(scale)[:, None]
    store_sums(y_ptr, bias_ptr, parts_ptr, counters_ptr, total, m, n, M, N)


@lru_cache(KEPT_PLANS)
def plan(
    layout: Panels, x: Operand, has_bias: bool, config: Config, experts: int | None = None
) -> Callable[..., Tensor]:
    """Return the product with a buffer in `layout`, for inputs like `x`."""
    e, block_m, block_n = layout.encoding, config.block_m, config.block_n
    block_k = max(min(config.block_k, next_power_of_2(e.group_size)), MIN_DEPTH)
    if e.cols % ALIGNMENT or e.group_size % ALIGNMENT:
        block_k = narrow_depth(block_k, block_m, config.warps)
    rows = e.rows // (experts or 1)
    tiles = (x.rows if experts else ceil_div(x.rows, block_m)) * ceil_div(rows, block_n)
    steps = e.groups * ceil_div(e.group_size, block_k)
    grid, workspace = split(tiles, block_m * block_n, steps, config, x.device)
    stage_bytes = block_k * (block_m * x.dtype.itemsize + block_n * e.code_bits // 8)
    launch = Launch(
        _packed_linear, grid, x.device, *buffer_offsets(layout),
        x.rows, rows, e.cols, e.groups, layout.row_words, e.group_size, e.code_bits, e.zero_code,
        block_m, block_n, block_k, **pipeline(config, stage_bytes, x.device),
    )  # fmt: skip
    shape = (*x.shape[:-1], rows)

    def multiply(
        layout: Panels, data: Tensor, x: Tensor, bias: Tensor | None, chosen: Tensor | None = None
    ) -> Tensor:
        y, bias = x.new_empty(shape), None if bias is None else bias.contiguous()
        launch(data, x.contiguous(), bias, chosen, y, *workspace())
        return y

    return multiply


def packed_linear(
    layout: Panels, data: Tensor, x: Tensor, bias: Tensor | None, config: Config
) -> Tensor:
    return plan(layout, Operand.of(x), bias is not None, config)(layout, data, x, bias)
