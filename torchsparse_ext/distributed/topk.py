"""Exact top-k over sharded scores, by exchanging counts instead of scores.

Scores are read as integer keys that sort the same way. The ranks find the k-th highest key four
bits at a time: each counts its keys at or above 15 trial values, and the counts are summed. If that
key is tied, the same search finds the last position in the pool at which a tied score is kept. All
pools share each all-reduce.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.reference.topk_mask import sort_keys
from .collectives import Group, sum_

_DIGIT = 4  # bits found in each round
_HEAD = 12  # leading bits found from a histogram; that leaves a few percent of the keys to sort


class ScoreShard(NamedTuple):
    """This rank's shard of one matrix of scores. `prefer` is as in `topk_mask_preferring`."""

    scores: Tensor
    prefer: Tensor | None
    shape: tuple[int, int]  # of the whole matrix
    corner: tuple[int, int]  # the row and column at which the shard starts
    groups: tuple[Group, ...]  # the process groups whose ranks hold the other shards

    @property
    def size(self) -> int:
        """The number of scores in the whole matrix."""
        return self.shape[0] * self.shape[1]


def share_out(pools: Sequence[Sequence[ScoreShard]], ks: list[int], absolute: bool) -> list[int]:
    """Return, for each shard in order, how many of its pool's `k` highest scores it holds.

    A pool is ranked as its matrices flattened and concatenated. Ties go to the lowest position.
    """
    is_double = any(shard.scores.dtype == torch.float64 for pool in pools for shard in pool)
    candidates = []
    for index, pool in enumerate(pools):
        start = 0
        for shard in pool:
            scores = shard.scores.double() if is_double else shard.scores
            keys = sort_keys(scores, absolute, shard.prefer).flatten()
            candidates.append(_Candidates(index, start, shard, keys))
            start += shard.size
    search = _Search(candidates, torch.tensor(ks, device=candidates[0].keys.device))
    return torch.stack(search.count_kept(search.kth_key(64 if is_double else 32))).tolist()


@dataclass(eq=False)
class _Candidates:
    """The scores of one shard that the search has yet to keep or reject."""

    pool: int
    start: int  # the position of the shard's matrix in the pool
    shard: ScoreShard
    keys: Tensor
    indices: Tensor = field(init=False)  # of `keys` in the flattened shard
    kept: Tensor = field(init=False)  # how many other scores of the shard are known to be kept
    ascending: Tensor = field(init=False)  # what is searched: the keys, then the ties' positions

    def count_at(self, least: Tensor) -> Tensor:
        """Return how many scores the shard keeps if the candidates from `least` upwards win."""
        return self.kept + len(self.ascending) - torch.searchsorted(self.ascending, least)

    def positions_of(self, key: Tensor) -> Tensor:
        """Return the positions in the pool of the candidates that have this key."""
        (top, left), width = self.shard.corner, self.shard.scores.shape[-1]
        indices = self.indices[self.keys == key]
        return self.start + (indices // width + top) * self.shard.shape[1] + indices % width + left


@dataclass
class _Search:
    """A search through all pools at once. `ks` and every result have one entry for each pool."""

    candidates: list[_Candidates]
    ks: Tensor

    def kth_key(self, bits: int) -> Tensor:
        """Return the k-th highest key, and leave as candidates the keys that begin as it does."""
        tail, half, at_least = bits - _HEAD, 1 << _HEAD - 1, {}
        for c in self.candidates:
            histogram = torch.bincount((c.keys >> tail).add_(half), minlength=2 * half + 1)
            at_least[c] = histogram.flip(0).cumsum(0).flip(0)
        heads = self._find(torch.zeros_like(self.ks), _HEAD, lambda c, least: at_least[c][least])
        for c in self.candidates:
            c.kept = at_least[c][heads[c.pool] + 1]
            c.indices = (c.keys >> tail == heads[c.pool] - half).nonzero()[:, 0]
            c.keys = c.keys[c.indices].long()
            c.ascending = c.keys.sort().values
        return self._find(heads - half << tail, tail, _Candidates.count_at)

    def count_kept(self, kth_key: Tensor) -> list[Tensor]:
        """Return how many scores each shard keeps, once ties at `kth_key` are broken."""
        counts = [c.count_at(kth_key[c.pool]) for c in self.candidates]
        if torch.equal(self._totals(counts), self.ks):
            return counts
        # Positions are counted back from the end, so that here too the highest values win.
        end = max(c.start + c.shard.size for c in self.candidates)
        for c in self.candidates:
            c.kept = c.kept + (c.keys > kth_key[c.pool]).sum()
            c.ascending = (end - c.positions_of(kth_key[c.pool])).flip(0)
        least = self._find(torch.zeros_like(kth_key), (end + 1).bit_length(), _Candidates.count_at)
        return [c.count_at(least[c.pool]) for c in self.candidates]

    def _find(self, found: Tensor, bits: int, count: Callable[..., Tensor]) -> Tensor:
        """Fill in the last `bits` of `found`, as high as they can be with k values at or above it.

        `count(candidates, values)` says how many of one shard are at or above each of `values`.
        """
        digits = torch.arange(1, 1 << _DIGIT, device=found.device)
        for shift in reversed(range(0, bits, _DIGIT)):
            trials = found[:, None] + (digits << shift)
            counts = [count(c, trials[c.pool]) for c in self.candidates]
            found = found + ((self._totals(counts) >= self.ks[:, None]).sum(1) << shift)
        return found

    def _totals(self, counts: Sequence[Tensor]) -> Tensor:
        """Sum the shards' `counts` within each pool, and over the ranks that hold other shards."""
        sums: dict[tuple[Group, ...], Tensor] = {}
        for c, count in zip(self.candidates, counts, strict=True):
            if (groups := c.shard.groups) not in sums:
                sums[groups] = count.new_zeros(len(self.ks), *count.shape)
            sums[groups][c.pool] += count
        return torch.stack([sum_(total, groups) for groups, total in sums.items()]).sum(0)
