"""y[M, N] = x[M, K] @ (weight * mask)[N, K]^T + bias, with any strides, summed in float32.

One program owns a tile of y, or one part of its sum (see split_k.py). It computes the transpose,
weight @ x^T, for two reasons: tensor cores take their left operand from registers, where the mask
has just been applied, and only their right operand may be as narrow as a few tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...formats.bits import ceil_div
from .configs import Config
from .floats import dot
from .launch import as_bytes, card, launch, pipeline
from .live_tiles import find_live, list_live
from .split_k import add_parts, new_parts, own_steps, store_part
from .tile_order import own_tile


@triton.jit(do_not_specialize=["M"])
def _masked_matmul(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    mask_ptr: tl.tensor,  # or None, if the weight is masked already
    lists_ptr: tl.tensor,  # of live tiles; or None, to visit all
    bias_ptr: tl.tensor,  # or None
    out_ptr: tl.tensor,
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
    store_part(out_ptr, bias_ptr, total, m, n, M, N)


def masked_matmul(
    x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None, config: Config
) -> Tensor:
    (tokens, cols), rows = x.shape, len(weight)
    block_m = min(config.block_m, card(x.device).max_sums // config.block_n)
    lists, masked = None, None
    if config.max_live is not None:
        # Where several programs would each load and apply a tile's mask, it is applied just once.
        is_reread = tokens > block_m
        tile = (config.block_n, config.block_k)
        live, masked = find_live(mask, tile, weight if is_reread else None)
        lists = list_live(live)
    weight, on_load = (weight, as_bytes(mask)) if masked is None else (masked, None)

    tiles = ceil_div(tokens, block_m) * ceil_div(rows, config.block_n)
    parts = new_parts(x, rows, tiles, ceil_div(cols, config.block_k), config)
    weight_bytes = config.block_n * (x.itemsize + (on_load is not None))
    stage_bytes = config.block_k * (block_m * x.itemsize + weight_bytes)
    launch(
        _masked_matmul, (tiles, len(parts)),
        x, weight, on_load, lists, None if bias is None else bias.contiguous(), parts,
        tokens, rows, cols, x.stride(), weight.stride(), mask.stride(),
        block_m, config.block_n, config.block_k,
        **pipeline(config, stage_bytes, x.device, indirect=lists is not None),
    )  # fmt: skip
    return add_parts(parts, x.dtype)
