"""What share of a mask's tiles is live, as the host needs to know to choose a kernel.

Reading that back waits for the device, so it is done once for each mask and again when the mask is
written to. It only ever chooses between kernels that are right for any mask: an answer gone stale,
as after a write that torch does not count, costs speed and nothing else.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from ..memo import Memo
from .live_tiles import find_live

# The side of the smallest tile worth skipping. A narrower tile counts as its whole cell.
CELL = 64


@dataclass
class _Census:
    cells: Tensor  # on the CPU
    shares: dict[tuple[int, int], float] = field(default_factory=dict)


_TAKEN: Memo[_Census] = Memo()


def live_share(mask: Tensor, tile: tuple[int, int]) -> float:
    """A graph that is being captured cannot wait for the device: it gets the last answer, or 1."""
    if mask.stride(0) < mask.stride(1):
        return live_share(mask.T, (tile[1], tile[0]))
    is_capturing = _is_capturing(mask)
    if (census := _TAKEN.get(mask, even_stale=is_capturing)) is None:
        if is_capturing:
            return 1.0
        cells, _ = find_live(mask, (CELL, CELL))
        census = _TAKEN.set(mask, _Census(cells.cpu().float()))
    if tile not in census.shares:
        window = [max(side // CELL, 1) for side in tile]
        census.shares[tile] = F.max_pool2d(census.cells[None], window, ceil_mode=True).mean().item()
    return census.shares[tile]


def _is_capturing(mask: Tensor) -> bool:
    return mask.is_cuda and torch.cuda.is_current_stream_capturing()
