"""Exact top-k over sharded scores, by exchanging counts.

Scores are read as integer keys. The ranks agree on the k-th highest key four bits at a time: each
counts its keys at or above 15 candidates, and the counts are summed. If that key is tied, the same
search finds the place in the pool from which its holders go. All pools share each round.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.reference.topk_mask import sort_keys
from .collectives import Group, sum_

_DIGIT = 4  # bits found in each round
_HEAD = 12  # bits found from a histogram; that leaves a few percent of the keys to be sorted


class Part(NamedTuple):
    """This rank's piece of one matrix of scores. `prefer` is as in `topk_mask_preferring`."""

    scores: Tensor
    prefer: Tensor | None
    shape: tuple[int, int]  # of the whole matrix
    corner: tuple[int, int]  # of the piece in it
    groups: tuple[Group, ...]  # whose ranks hold the other pieces

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


def share_out(pools: Sequence[Sequence[Part]], ks: Sequence[int], absolute: bool) -> list[int]:
    """How many of its pool's `k` highest scores lie in each piece, for all pools in order.

    A pool is its matrices, flattened and end to end. Ties go to the lowest index in it.
    """
    is_double = any(part.scores.dtype == torch.float64 for pool in pools for part in pool)
    pieces = []
    for index, pool in enumerate(pools):
        starts = accumulate((part.size for part in pool), initial=0)
        for part, start in zip(pool, starts, strict=False):
            scores = part.scores.double() if is_double else part.scores
            keys = sort_keys(scores, absolute, part.prefer)
            pieces.append(_Piece(index, start, part, keys.flatten()))
    search = _Search(pieces, torch.tensor(ks, device=pieces[0].keys.device))
    threshold = _kth_key(search, 64 if is_double else 32)
    _break_ties_(search, threshold)
    return torch.stack([piece.kept for piece in pieces]).tolist()


@dataclass
class _Piece:
    pool: int
    start: int  # of its matrix in the pool
    part: Part
    keys: Tensor  # those still in question

    def __post_init__(self) -> None:
        self.kept = self.keys.new_zeros((), dtype=torch.int64)  # those known to be chosen
        self.indices = self.kept.new_empty(0)  # of `keys` in the piece

    def places(self, indices: Tensor) -> Tensor:
        """In the pool."""
        (top, left), width = self.part.corner, self.part.scores.shape[-1]
        row, col = indices // width + top, indices % width + left
        return self.start + row * self.part.shape[1] + col


class _Search:
    def __init__(self, pieces: list[_Piece], ks: Tensor) -> None:
        self.pieces, self.ks = pieces, ks

    def totals(self, counts: Sequence[Tensor]) -> Tensor:
        """For each pool, the sum of its pieces' `counts` on all ranks that hold different ones."""
        sums: dict[tuple[Group, ...], Tensor] = {}
        for piece, count in zip(self.pieces, counts, strict=True):
            if (groups := piece.part.groups) not in sums:
                sums[groups] = count.new_zeros(len(self.ks), *count.shape)
            sums[groups][piece.pool] += count
        return torch.stack([sum_(total, groups) for groups, total in sums.items()]).sum(0)

    def refined(
        self, found: Tensor, shifts: range, count: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        """The highest values, with new digits at `shifts`, that k of each pool are at or above.

        `count` says how many of the i-th piece are at or above each of some values.
        """
        digits = torch.arange(1, 1 << _DIGIT, device=found.device)
        for shift in reversed(shifts):
            candidates = found[:, None] + (digits << shift)
            counts = [count(i, candidates[piece.pool]) for i, piece in enumerate(self.pieces)]
            found = found + ((self.totals(counts) >= self.ks[:, None]).sum(1) << shift)
        return found

    def refined_among(self, found: Tensor, bits: int, values: Sequence[Tensor]) -> Tensor:
        """The same for the last `bits`, from each piece's `values` in rising order."""

        def count(i: int, least: Tensor) -> Tensor:
            return self.pieces[i].kept + len(values[i]) - torch.searchsorted(values[i], least)

        return self.refined(found, range(0, bits, _DIGIT), count)


def _kth_key(search: _Search, bits: int) -> Tensor:
    """It leaves each piece with just the keys that share their first bits with it."""
    tail, half = bits - _HEAD, 1 << _HEAD - 1
    at_least = [
        torch.bincount((piece.keys >> tail).add_(half), minlength=2 * half + 1)
        .flip(0)
        .cumsum(0)
        .flip(0)
        for piece in search.pieces
    ]
    zeros, shifts = torch.zeros_like(search.ks), range(0, _HEAD, _DIGIT)
    heads = search.refined(zeros, shifts, lambda i, least: at_least[i][least])
    for piece, counts in zip(search.pieces, at_least, strict=True):
        piece.kept = counts[heads[piece.pool] + 1]
        piece.indices = (piece.keys >> tail == heads[piece.pool] - half).nonzero()[:, 0]
        piece.keys = piece.keys[piece.indices].long()
    rising = [piece.keys.sort().values for piece in search.pieces]
    return search.refined_among(heads - half << tail, tail, rising)


def _break_ties_(search: _Search, threshold: Tensor) -> None:
    """Brings each piece's `kept` to its final count."""
    tied = []
    for piece in search.pieces:
        piece.kept = piece.kept + (piece.keys > threshold[piece.pool]).sum()
        tied.append(piece.indices[piece.keys == threshold[piece.pool]])
    with_ties = [piece.kept + len(own) for piece, own in zip(search.pieces, tied, strict=True)]
    if not torch.equal(search.totals(with_ties), search.ks):
        # Counted back from the end, so that here too it is the highest that win.
        last = max(piece.start + piece.part.size for piece in search.pieces)
        pairs = zip(search.pieces, tied, strict=True)
        rising = [(last - piece.places(own)).flip(0) for piece, own in pairs]
        least = search.refined_among(torch.zeros_like(threshold), (last + 1).bit_length(), rising)
        pairs = zip(search.pieces, rising, strict=True)
        with_ties = [piece.kept + (own >= least[piece.pool]).sum() for piece, own in pairs]
    for piece, count in zip(search.pieces, with_ties, strict=True):
        piece.kept = count
