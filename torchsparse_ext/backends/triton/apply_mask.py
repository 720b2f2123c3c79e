"""out = x where the mask is true, else zero. One program owns a run of elements."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats.bits import ceil_div
from ..errors import require_kernel_dtype
from .launch import KEPT_PLANS, Launch, card

# One 16-byte load of x for each thread. With more, the mask's widest load covers other
# elements than x's, and Triton brings the two together through shared memory.
THREAD_BYTES, WARPS = 16, 4


@triton.jit
def _apply_mask(
    x_ptr: tl.tensor, mask_ptr: tl.tensor, out_ptr: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < count)
    kept = tl.load(mask_ptr + at, at < count) != 0
    tl.store(out_ptr + at, tl.where(kept, x, tl.zeros_like(x)), at < count)


@lru_cache(KEPT_PLANS)
def _plan(count: int, dtype: torch.dtype, device: torch.device) -> Launch:
    require_kernel_dtype(dtype)
    block = WARPS * card(device).warp_size * THREAD_BYTES // dtype.itemsize
    return Launch(_apply_mask, (ceil_div(count, block),), device, count, block, num_warps=WARPS)


def apply_mask(x: Tensor, mask: Tensor, out: Tensor | None = None) -> Tensor:
    """Zero x where the mask is false. `out`, if given, is contiguous and may be `x`."""
    out = x.new_empty(x.shape) if out is None else out
    _plan(x.numel(), x.dtype, x.device)(x.contiguous(), mask.contiguous(), out)
    return out
