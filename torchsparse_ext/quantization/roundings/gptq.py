"""GPTQ (Frantar et al., 2022): the other weights of a row make up for each rounding error."""

import torch
from torch import Tensor

from ...formats.bits import pad_last
from ...least_squares import error_feedback
from ...least_squares.moments import Regression
from ..grids import Grid
from .base import ROUNDINGS, CalibratedRounding
from .levels import Levels, Span, check_pinnable, descend_, pinned_levels, rows_at_once, span_of

DAMPING = 0.01
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6)  # shares of a group's range that are tried
_REFINEMENTS = 2


@ROUNDINGS.register
class GPTQ(CalibratedRounding):
    name = "gptq"

    def check(self, grid: Grid, bits: int) -> None:
        check_pinnable(self.name, grid)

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
        mean_squares = gram.diagonal().clone()
        # The strongest inputs go first, as the last errors are not corrected.
        order = mean_squares.argsort(descending=True, stable=True)
        gram = error_feedback.reordered(gram, order)
        moves, _ = error_feedback.compensation_factors(gram)

    def cost(error: Tensor) -> Tensor:
        return (error.square() if gram is None else (gram @ error).mul_(error)).sum(0)

    def round_rows(rows: Tensor, kept: Tensor) -> Tensor:
        plain = grid.fake_quantize(rows, bits, kept, None)
        wanted, plain, scale, low, high = (
            t.T[order].contiguous()
            for t in (rows, plain, *_ranges(rows, kept, mean_squares, grid, bits))
        )
        levels = Levels(scale, low, high, bits == 1)
        rounded = levels.nearest(slice(None), wanted)
        if gram is not None:
            swept = wanted.clone()
            for run in error_feedback.input_ranges(len(swept)):
                error_feedback.compensate_range_(swept, moves, run, levels.nearest)
            # Errors passed to pruned weights come straight back, so a sparse row can lose by it.
            rounded = torch.where(cost(swept - wanted) < cost(rounded - wanted), swept, rounded)
            for _ in range(_REFINEMENTS):
                descend_(rounded, wanted, gram, levels)
        # Where pinning costs more than all this gains, the row is left to nearest rounding.
        gained = cost(rounded - wanted) < cost(plain - wanted)
        return torch.where(gained, rounded, wanted)[order.argsort()].T

    count = rows_at_once(weight)
    return torch.cat(list(map(round_rows, weight.split(count), mask.split(count))))


def _ranges(
    weight: Tensor, mask: Tensor, mean_squares: Tensor, grid: Grid, bits: int
) -> list[Tensor]:
    """Return each weight's scale, lowest level and highest level, as [outputs, inputs]."""
    cols = weight.shape[1]
    size = min(grid.group_size or cols, cols)
    groups, kept, mean_squares = (
        pad_last(t, cols + -cols % size).unflatten(-1, (-1, size))
        for t in (weight, mask, mean_squares)
    )
    span = _best_clipping(groups, kept, mean_squares, grid, bits)
    levels = pinned_levels(groups, kept, span, grid, bits)
    return [t.expand_as(groups).flatten(1)[:, :cols] for t in levels]


def _best_clipping(
    groups: Tensor, kept: Tensor, mean_squares: Tensor, grid: Grid, bits: int
) -> Span:
    """Clip each group's range for the least weighted error."""
    if grid.keeps_signs(bits):
        return span_of(groups, kept, 1.0, grid, bits)
    best, least = groups.new_zeros(()), groups.new_full((), torch.inf)
    for share in _CLIPPINGS:
        scale, lowest, highest = span = span_of(groups, kept, share, grid, bits)
        levels = groups / torch.where(scale != 0, scale, 1)
        error = levels.round_().clamp_(lowest, highest).mul_(scale).sub_(groups)
        cost = error.square_().mul_(mean_squares).sum(2, keepdim=True)
        is_better = (cost < least) | (share == 1)
        best = torch.where(is_better, torch.stack(span), best)
        least = torch.where(is_better, cost, least)
    return Span(*best)
