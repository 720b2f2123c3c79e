"""The values that a calibrated rounding may give each weight of a group.

A grid takes its scales from the weights on every call. So that it finds the one chosen here, each
group's extreme weights are pinned to its end codes: the result is then a fixed point of nearest
rounding, and needs no state of its own to be trained on, saved or packed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...backends.reference.fake_quantize import round_groups, sign_grid
from ...backends.reference.full_range import scale_for
from ...least_squares import error_feedback
from ..grids import DefaultGrid, FullRangeGrid, Grid

# Rounding holds about 15 copies of its rows, but each batch of rows costs calls for every input.
_WEIGHTS_AT_ONCE, _FEWEST_ROWS, _ROWS_ON_A_GPU = 3 << 20, 512, 8192


class Levels(NamedTuple):
    """For each weight, its scale and the lowest and highest multiple of it that it may take."""

    scale: Tensor
    low: Tensor
    high: Tensor
    is_binary: bool

    def nearest(self, i: int | slice, weight: Tensor) -> Tensor:
        step = self.scale[i]
        levels = step.new_ones(()).copysign(weight) if self.is_binary else (weight / step).round_()
        return levels.clamp_(self.low[i], self.high[i]).mul_(step)


class Span(NamedTuple):
    """For each group, its scale and its end levels, as [..., 1]."""

    scale: Tensor
    lowest: Tensor
    highest: Tensor


def check_pinnable(rounding: str, grid: Grid) -> None:
    if type(grid) not in (DefaultGrid, FullRangeGrid):
        raise ValueError(
            f"rounding {rounding!r} works on the default grid and 'full_range' only; use one of "
            "them, or rounding='nearest'"
        )


def rows_at_once(weight: Tensor) -> int:
    """Return how many rows of an [outputs, inputs] weight to round together."""
    if not weight.is_cpu:
        return _ROWS_ON_A_GPU
    return max(_FEWEST_ROWS, _WEIGHTS_AT_ONCE // weight.shape[1])


def span_of(groups: Tensor, kept: Tensor, share: Tensor | float, grid: Grid, bits: int) -> Span:
    """Return the span that covers `share` of the range of each of [a, b, size] groups.

    They are zero where not `kept`. A tensor of shares, [a, 1, 1], broadcasts against them.
    """
    if grid.keeps_signs(bits):  # the scale is a mean magnitude, which any codes keep
        scale = sign_grid(groups, kept, bits).scale
        return Span(scale, -torch.ones_like(scale), torch.ones_like(scale))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    if isinstance(grid, FullRangeGrid):
        scale = scale_for(torch.where(high >= -low, high, low) * share, bits, grid.group_size)
        lowest = torch.full_like(low, -(2 ** (bits - 1)))
        return Span(scale, lowest, -1 - lowest)
    ends = (torch.cat([low, high], 2) * share).flatten(1)
    _, scale, zero = round_groups(ends, bits, 2, grid.symmetric, None)
    if not grid.symmetric:  # with no positive weight, none could be pinned above zero
        zero = torch.where(high > 0, zero, 2**bits - 1)
    lowest = torch.zeros_like(low) - zero + grid.symmetric
    return Span(scale, lowest, lowest + (2**bits - 1 - grid.symmetric))


def pinned_levels(groups: Tensor, kept: Tensor, span: Span, grid: Grid, bits: int) -> list[Tensor]:
    """Return each group's scale, and each weight's lowest and highest level within `span`."""
    scale, lowest, highest = span
    low, high = lowest * kept, highest * kept
    least, most = groups.min(2, keepdim=True), groups.max(2, keepdim=True)
    top, bottom = most.indices.expand_as(lowest), least.indices.expand_as(lowest)
    if isinstance(grid, FullRangeGrid):
        high.scatter_(2, torch.where(most.values >= -least.values, top, bottom), lowest)
    elif not grid.keeps_signs(bits):
        pins_top = most.values >= -least.values if grid.symmetric else highest > 0
        pins_bottom = ~pins_top if grid.symmetric else lowest < 0
        low.scatter_(2, top, torch.where(pins_top, highest, lowest))
        high.scatter_(2, bottom, torch.where(pins_bottom, lowest, highest))
    live = kept & (scale != 0)
    return [torch.where(scale != 0, scale, 1), low * live, high * live]


def descend_(rounded: Tensor, wanted: Tensor, gram: Tensor, levels: Levels) -> None:
    """Run one pass of coordinate descent over [inputs, outputs] weights. The error cannot rise."""
    for run in error_feedback.input_ranges(len(rounded)):
        span = slice(run.start, run.stop)
        relative = gram[span] / gram.diagonal()[span, None]
        best = rounded[span] - relative @ (rounded - wanted)
        for offset, i in enumerate(run):
            chosen = levels.nearest(i, best[offset])
            later = relative[offset + 1 :, i]
            best[offset + 1 :].addr_(later, rounded[i] - chosen)
            rounded[i] = chosen
