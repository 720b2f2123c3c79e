"""GPTQ (Frantar et al., 2022): the other weights of a row make up for each rounding error.

The grid takes its scales from the weights on every call. So that it finds the ones chosen here,
each group's extreme weights are pinned to its end codes: the result is then a fixed point of
nearest rounding, and needs no state of its own to be trained on, saved or packed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...backends.reference.fake_quantize import divide, round_groups
from ...formats.bits import pad_last
from ...least_squares import error_feedback
from ...least_squares.moments import Regression
from ...ops import fake_quantize
from ..grids import DefaultGrid, Grid
from .base import ROUNDINGS, CalibratedRounding

DAMPING = 0.01
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6)  # shares of a group's range that are tried
_REFINEMENTS = 2
_ROWS_AT_ONCE = 8192


class _Levels(NamedTuple):
    """For each weight, its scale and the lowest and highest multiple of it that it may take."""

    scale: Tensor
    low: Tensor
    high: Tensor
    is_binary: bool

    def nearest(self, i: int | slice, weight: Tensor) -> Tensor:
        step = self.scale[i]
        levels = step.new_ones(()).copysign(weight) if self.is_binary else (weight / step).round_()
        return levels.clamp_(self.low[i], self.high[i]).mul_(step)


@ROUNDINGS.register
class GPTQ(CalibratedRounding):
    name = "gptq"

    def check(self, grid: Grid, bits: int) -> None:
        if type(grid) is not DefaultGrid:
            raise ValueError(
                "rounding 'gptq' works on the default grid only; leave out grid, or use "
                "rounding='nearest'"
            )

    def solve(
        self, weight: Tensor, mask: Tensor, data: Regression | None, grid: Grid, bits: int
    ) -> Tensor:
        return round_with_compensation(weight, mask, data and data.gram, grid, bits)


def round_with_compensation(
    weight: Tensor, mask: Tensor, gram: Tensor | None, grid: Grid, bits: int
) -> Tensor:
    """Round an [outputs, inputs] weight, zero outside `mask`, so that its outputs change least.

    `gram` is the mean outer product of the inputs; None where they tell nothing, as in a lookup.
    """
    if gram is None:
        mean_squares = weight.new_ones(weight.shape[1])
        order = torch.arange(len(mean_squares), device=weight.device)
    else:
        gram = error_feedback.damped(gram, DAMPING)
        mean_squares = gram.diagonal()
        # The strongest inputs go first, as the last errors are not corrected.
        order = mean_squares.argsort(descending=True, stable=True)
        gram = gram[order][:, order]
        moves, _ = error_feedback.compensation_factors(gram)

    def cost(error: Tensor) -> Tensor:
        return (error.square() if gram is None else (gram @ error).mul_(error)).sum(0)

    def round_rows(rows: Tensor, kept: Tensor) -> Tensor:
        plain = fake_quantize(rows, bits, grid.group_size, symmetric=grid.symmetric, mask=kept)
        wanted, plain, scale, low, high = (
            t.T[order].contiguous()
            for t in (rows, plain, *_ranges(rows, kept, mean_squares, grid, bits))
        )
        levels = _Levels(scale, low, high, bits == 1)
        rounded = levels.nearest(slice(None), wanted)
        if gram is not None:
            swept = wanted.clone()
            for run in error_feedback.input_ranges(len(swept)):
                error_feedback.compensate_range_(swept, moves, run, levels.nearest)
            # Errors passed to pruned weights come straight back, so a sparse row can lose by it.
            rounded = torch.where(cost(swept - wanted) < cost(rounded - wanted), swept, rounded)
            for _ in range(_REFINEMENTS):
                _descend_(rounded, wanted, gram, levels)
        # Where pinning costs more than all this gains, the row is left to nearest rounding.
        gained = cost(rounded - wanted) < cost(plain - wanted)
        return torch.where(gained, rounded, wanted)[order.argsort()].T

    return torch.cat(list(map(round_rows, weight.split(_ROWS_AT_ONCE), mask.split(_ROWS_AT_ONCE))))


def _descend_(rounded: Tensor, wanted: Tensor, gram: Tensor, levels: _Levels) -> None:
    """Run one pass of coordinate descent over the inputs. The error cannot rise."""
    for run in error_feedback.input_ranges(len(rounded)):
        span = slice(run.start, run.stop)
        relative = gram[span] / gram.diagonal()[span, None]
        best = rounded[span] - relative @ (rounded - wanted)
        for offset, i in enumerate(run):
            chosen = levels.nearest(i, best[offset])
            later = relative[offset + 1 :, i]
            best[offset + 1 :].addr_(later, rounded[i] - chosen)
            rounded[i] = chosen


def _ranges(
    weight: Tensor, mask: Tensor, mean_squares: Tensor, grid: Grid, bits: int
) -> list[Tensor]:
    """Return each weight's scale, lowest level and highest level, as [outputs, inputs]."""
    cols = weight.shape[1]
    size = min(grid.group_size or cols, cols)
    groups, mean_squares = (
        pad_last(t, cols + -cols % size).unflatten(-1, (-1, size)) for t in (weight, mean_squares)
    )
    if grid.symmetric and bits < 3:  # the scale is a mean magnitude, which any codes keep
        scale = round_groups(weight, bits, size, True, mask).scale
        low, high = -torch.ones_like(groups), torch.ones_like(groups)
    else:
        scale, lowest, highest = _best_clipping(groups, mean_squares, bits, grid.symmetric)
        low, high = lowest.expand_as(groups).clone(), highest.expand_as(groups).clone()
        least, most = groups.min(2, keepdim=True), groups.max(2, keepdim=True)
        pins_top = most.values >= -least.values if grid.symmetric else highest > 0
        pins_bottom = ~pins_top if grid.symmetric else lowest < 0
        low.scatter_(2, most.indices, torch.where(pins_top, highest, lowest))
        high.scatter_(2, least.indices, torch.where(pins_bottom, lowest, highest))
    live = (scale > 0).expand_as(groups).flatten(1)[:, :cols] & mask
    scale, low, high = (t.expand_as(groups).flatten(1)[:, :cols] for t in (scale, low, high))
    return [torch.where(live, scale, 1), low * live, high * live]


def _best_clipping(groups: Tensor, mean_squares: Tensor, bits: int, symmetric: bool) -> Tensor:
    """Clip each group's range for the least weighted error. Return its scale and end levels."""
    low, high = groups.aminmax(dim=2, keepdim=True)
    ends, best, least = torch.cat([low, high], 2).flatten(1), low.new_zeros(()), low + torch.inf
    for share in _CLIPPINGS:
        _, scale, zero = round_groups(ends * share, bits, 2, symmetric, None)
        if not symmetric:  # with no positive weight, none could be pinned above zero
            zero = torch.where(high > 0, zero, 2**bits - 1)
        lowest = torch.zeros_like(scale) - zero + symmetric
        highest = lowest + (2**bits - 1 - symmetric)
        error = divide(groups, scale).round_().clamp_(lowest, highest).mul_(scale).sub_(groups)
        cost = error.square_().mul_(mean_squares).sum(2, keepdim=True)
        is_better = (cost < least) | (share == 1)
        best = torch.where(is_better, torch.stack([scale, lowest, highest]), best)
        least = torch.where(is_better, cost, least)
    return best
