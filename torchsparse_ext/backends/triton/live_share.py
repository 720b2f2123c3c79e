"""Measures the share of a mask's tiles that are live (hold a kept weight), to choose a kernel.

Reading that back waits for the device, so it is cached until the mask is written to, and a layer
measures its mask when it changes it. The share only chooses between kernels that are right for any
mask, so a stale one, as after a write that torch's version counter misses, costs only speed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..memo import Memo
from .live_tiles import find_live

# The side of the smallest tile worth skipping. A narrower tile counts as its whole cell.
CELL = 64

# For each mask: which cells are live, on the CPU, and the shares found so far for each tile size.
_CACHE: Memo[tuple[Tensor, dict[tuple[int, int], float]]] = Memo()


def measure_mask(mask: Tensor) -> None:
    """Wait for the device now, so that no product with this mask or its transpose has to."""
    live_share(mask, (CELL, CELL))


def live_share(mask: Tensor, tile: tuple[int, int]) -> float:
    """Return the share of live tiles. During CUDA graph capture, return the last answer or 1."""
    if mask.stride(0) < mask.stride(1):
        return live_share(mask.T, (tile[1], tile[0]))
    is_capturing = _is_capturing(mask)
    if (live := _CACHE.get(mask, even_stale=is_capturing)) is None:
        if is_capturing:
            return 1.0
        live = _CACHE.set(mask, (find_live(mask, (CELL, CELL))[0].cpu().float(), {}))
    cells, shares = live
    if tile not in shares:
        window = [max(side // CELL, 1) for side in tile]
        shares[tile] = F.max_pool2d(cells[None], window, ceil_mode=True).mean().item()
    return shares[tile]


def _is_capturing(mask: Tensor) -> bool:
    return mask.is_cuda and torch.cuda.is_current_stream_capturing()
