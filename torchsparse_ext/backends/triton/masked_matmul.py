"""y[M, N] = x[M, K] @ (weight * mask)[N, K]^T + bias, with any strides, summed in float32.

One program owns a tile of y, or one part of its sum (see split_k.py). It computes the transpose,
weight @ x^T, for two reasons: tensor cores take their left operand from registers, where the mask
has just been applied, and only their right operand may be as narrow as a few tokens.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from ...formats.bits import ceil_div
from .configs import Config
from .floats import dot
from .launch import (
    ALIGNMENT,
    KEPT_PLANS,
    MIN_DEPTH,
    NARROW_SUMS,
    Launch,
    card,
    narrow_depth,
    pipeline,
)
from .live_tiles import find_live, list_live
from .operands import Operand
from .split_k import own_steps, split, store_sums
from .tile_order import own_tile


@triton.jit(do_not_specialize=["M"])
def _masked_matmul(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    mask_ptr: tl.tensor,  # or None, if the weight is masked already
    lists_ptr: tl.tensor,  # of live tiles; or None, to visit all
    bias_ptr: tl.tensor,  # or None
    y_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    mask_strides: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tile_m, tile_n = own_tile(M, N, BLOCK_M, BLOCK_N)
    m = tile_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tile_n.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    x_ptr += k.to(tl.int64)[:, None] * x_strides[1] + m[None, :] * x_strides[0]
    weight_ptr += n[:, None] * weight_strides[0] + k.to(tl.int64)[None, :] * weight_strides[1]
    if mask_ptr is not None:
        mask_ptr += n[:, None] * mask_strides[0] + k.to(tl.int64)[None, :] * mask_strides[1]

    steps = (K + BLOCK_K - 1) // BLOCK_K
    if lists_ptr is not None:
        lists_ptr += tile_n * (1 + steps)
        steps = tl.load(lists_ptr)
    first, last = own_steps(steps)

    total = tl.full((BLOCK_N, BLOCK_M), 0.0, tl.float32)
    for step in range(first, last):
        start = (step if lists_ptr is None else tl.load(lists_ptr + 1 + step)) * BLOCK_K
        in_k, shift = k < K - start, tl.cast(start, tl.int64)
        in_weight = (n < N)[:, None] & in_k[None, :]
        x = tl.load(x_ptr + shift * x_strides[1], in_k[:, None] & (m < M)[None, :], 0.0)
        weight = tl.load(weight_ptr + shift * weight_strides[1], in_weight, 0.0)
        if mask_ptr is not None:  # a select, not a product: a masked NaN must vanish
            kept = tl.load(mask_ptr + shift * mask_strides[1], in_weight, 0) != 0
            weight = tl.where(kept, weight, tl.zeros_like(weight))
        total = dot(weight, x, total)
        if mask_ptr is not None:
            # Using the sums ends the product within its step. Left running into the next, it reads
            # the masked tile from registers that ptxas before 13.3 may reuse too soon on Hopper.
            total += 0.0
    store_sums(y_ptr, bias_ptr, parts_ptr, counters_ptr, total, m, n, M, N)


def _fitted(config: Config, x: Operand, weight: Operand, mask: Operand) -> Config:
    """Return `config`, with its tiles cut down to what the registers hold for these operands."""
    is_wide = x.has_wide_loads() and weight.has_wide_loads(or_transposed=True)
    is_wide &= mask.has_wide_loads(or_transposed=True)
    max_sums = card(x.device).max_sums
    if not is_wide or weight.rows % ALIGNMENT:  # narrow stores take registers too
        max_sums = NARROW_SUMS * 32 * config.warps
    block_m = min(config.block_m, max(max_sums // config.block_n, MIN_DEPTH))
    if is_wide:
        return replace(config, block_m=block_m)
    block_k = narrow_depth(config.block_k, block_m + 2 * config.block_n, config.warps)
    return replace(config, block_m=block_m, block_k=block_k)


@lru_cache(KEPT_PLANS)
def plan(
    x: Operand, weight: Operand, mask: Operand, has_bias: bool, config: Config
) -> Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]:
    """Return the product for operands like these. `x` is a matrix, or else contiguous."""
    (rows, cols), tokens, itemsize = weight.shape, x.rows, x.dtype.itemsize
    config = _fitted(config, x, weight, mask)
    block_m, tile = config.block_m, (config.block_n, config.block_k)
    skips = config.max_live is not None
    # Where several programs would each load and apply a tile's mask, it is applied just once.
    masks_first = skips and tokens > block_m

    tiles = ceil_div(tokens, block_m) * ceil_div(rows, config.block_n)
    steps = ceil_div(cols, config.block_k)
    grid, workspace = split(tiles, block_m * config.block_n, steps, config, x.device)
    weight_bytes = config.block_n * (itemsize + (not masks_first))
    stage_bytes = config.block_k * (block_m * itemsize + weight_bytes)
    launch = Launch(
        _masked_matmul, grid, x.device, tokens, rows, cols,
        x.matrix_strides, (cols, 1) if masks_first else weight.strides, mask.strides,
        block_m, *tile, **pipeline(config, stage_bytes, x.device, indirect=skips),
    )  # fmt: skip
    shape = (*x.shape[:-1], rows)

    def multiply(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
        y, bias = x.new_empty(shape), None if bias is None else bias.contiguous()
        if not skips:
            launch(x, weight, mask, None, bias, y, *workspace())
            return y
        live, masked = find_live(mask, tile, weight if masks_first else None)
        operands = (masked, None) if masks_first else (weight, mask)
        launch(x, *operands, list_live(live), bias, y, *workspace())
        return y

    return multiply


def masked_matmul(
    x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None, config: Config
) -> Tensor:
    operands = map(Operand.of, (x, weight, mask))
    return plan(*operands, bias is not None, config)(x, weight, mask, bias)
