"""The weight gradient: out[N, K] = mask * (grad[M, N]^T @ x[M, K]), summed in float32.

One program owns a tile of the output and loops over the tokens. If its tile of the mask is
empty it only writes zeros, so no list of live tiles is needed.
"""

from dataclasses import replace
from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from ...formats.bits import ceil_div
from .configs import Config
from .floats import dot, narrow
from .launch import KEPT_PLANS, MIN_DEPTH, NARROW_SUMS, Launch, narrow_depth, pipeline
from .operands import Operand
from .tile_order import own_tile


@triton.jit
def _load_mask(
    mask_ptr: tl.tensor, strides: tl.tuple, n: tl.tensor, k: tl.tensor, N: tl.tensor, K: tl.tensor
) -> tl.tensor:
    return tl.load(mask_ptr + n * strides[0] + k * strides[1], (n < N) & (k < K), 0)


@triton.jit(do_not_specialize=["M"])
def _masked_outer(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    grad_strides: tl.tuple,
    x_strides: tl.tuple,
    mask_strides: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tile_n, tile_k = own_tile(N, K, BLOCK_N, BLOCK_K)
    n = tile_n.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    k = tile_k.to(tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    m = tl.arange(0, BLOCK_M)
    grad_ptr += n * grad_strides[1] + m.to(tl.int64)[None, :] * grad_strides[0]
    x_ptr += m.to(tl.int64)[:, None] * x_strides[0] + k * x_strides[1]

    out_ptr += n * K + k
    if M == 0 or tl.max(_load_mask(mask_ptr, mask_strides, n, k, N, K)) == 0:
        tl.store(out_ptr, 0.0, (n < N) & (k < K))
        return

    total = tl.full((BLOCK_N, BLOCK_K), 0.0, tl.float32)
    for start in range(0, M, BLOCK_M):
        in_m, shift = m < M - start, tl.cast(start, tl.int64)
        grad = tl.load(grad_ptr + shift * grad_strides[0], (n < N) & in_m[None, :], 0.0)
        x = tl.load(x_ptr + shift * x_strides[0], in_m[:, None] & (k < K), 0.0)
        total = dot(grad, x, total)

    # Read again, from the cache: held through the loop, it would take registers from the sums.
    kept = _load_mask(mask_ptr, mask_strides, n, k, N, K) != 0
    out = narrow(total, out_ptr.dtype.element_ty)
    tl.store(out_ptr, tl.where(kept, out, tl.zeros_like(out)), (n < N) & (k < K))


@lru_cache(KEPT_PLANS)
def _plan(grad: Operand, x: Operand, mask: Operand, config: Config) -> Launch:
    rows, cols = mask.shape
    if not all(operand.has_wide_loads() for operand in (grad, x, mask)):
        max_sums = NARROW_SUMS // 2 * 32 * config.warps  # each sum has a mask to load as well
        block_k = min(config.block_k, max(max_sums // config.block_n, MIN_DEPTH))
        block_m = narrow_depth(config.block_m, config.block_n + block_k, config.warps)
        config = replace(config, block_m=block_m, block_k=block_k)
    tiles = ceil_div(rows, config.block_n) * ceil_div(cols, config.block_k)
    stage_bytes = config.block_m * (config.block_n + config.block_k) * x.dtype.itemsize
    return Launch(
        _masked_outer, (tiles,), x.device, x.rows, rows, cols,
        grad.strides, x.strides, mask.strides,
        config.block_m, config.block_n, config.block_k, **pipeline(config, stage_bytes, x.device),
    )  # fmt: skip


def masked_outer(grad: Tensor, x: Tensor, mask: Tensor, config: Config) -> Tensor:
    out = x.new_empty(mask.shape)
    _plan(*map(Operand.of, (grad, x, mask)), config)(grad, x, mask, out)
    return out
