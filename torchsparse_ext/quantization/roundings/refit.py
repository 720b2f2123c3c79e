"""Rounding toward the original model's outputs, so that a layer corrects those before it.

The target is that of Qronos and GPTAQ. Its squared error is, up to a constant, the distance from
the float weights that fit it best, so those are found first and then rounded.

Groups are rounded one after another, with GPTQ's error feedback. A group's scale is chosen only
when its turn comes, by rounding it at several scales and keeping the one that does least harm.
Weights are [inputs, outputs] in the helpers, so that those of one input are contiguous.
"""

import math

import torch
from torch import Tensor

from ...least_squares import error_feedback
from ...least_squares.conjugate_gradients import refine_
from ...least_squares.moments import Regression
from ...utils.paging import paged
from ..grids import Grid
from .base import ROUNDINGS, CalibratedRounding
from .gptq import round_with_compensation
from .levels import Levels, check_pinnable, descend_, pinned_levels, rows_at_once, span_of

_FIT_RIDGE = 4.0  # times that of the rounding, since much of the target's error cannot be undone
_LEAST_RIDGE = 0.005
_SCALES = 12
_REFINEMENTS = 2
_INPUTS_PER_UPDATE = 32
_TRIALS_AT_ONCE = 1 << 22  # weights of one group, times scales


@ROUNDINGS.register
class RefitRounding(CalibratedRounding):
    name = "refit"
    needs_targets = needs_sensitivity = True

    def check(self, grid: Grid, bits: int) -> None:
        check_pinnable(self.name, grid)

    def solve(
        self, weight: Tensor, mask: Tensor, data: Regression | None, grid: Grid, bits: int
    ) -> Tensor:
        if data is None or data.gram is None:
            return round_with_compensation(weight, mask, None, grid, bits)
        ridge = _ridge(data)
        if data.cross is not None:
            weight = _best_fit(weight, mask, data.gram, data.cross, _FIT_RIDGE * ridge + data.noise)
        groups = _strongest_first(data.gram.diagonal() + ridge, grid.group_size)
        order, sizes = torch.cat(groups), [len(group) for group in groups]
        gram = error_feedback.reordered(data.gram, order)
        gram.diagonal().add_(ridge[order])
        moves, costs = error_feedback.compensation_factors(gram)

        def cost(error: Tensor) -> Tensor:
            return (gram @ error).mul_(error).sum(0)

        def round_rows(rows: Tensor, kept: Tensor) -> Tensor:
            plain = grid.fake_quantize(rows, bits, kept, None)
            wanted, plain, kept = (t.T[order].contiguous() for t in (rows, plain, kept))
            rounded, levels = _sweep(wanted, kept, sizes, moves, costs, grid, bits)
            for _ in range(_REFINEMENTS):
                descend_(rounded, wanted, gram, levels)
            # Errors passed to pruned weights come straight back, so a sparse row can lose by it.
            gained = cost(rounded - wanted) < cost(plain - wanted)
            return torch.where(gained, rounded, wanted)[order.argsort()].T

        count = max(1, min(_TRIALS_AT_ONCE // (_SCALES * max(sizes)), rows_at_once(weight)))
        return torch.cat(list(map(round_rows, weight.split(count), mask.split(count))))


def _ridge(data: Regression) -> Tensor:
    """Return how far to distrust each input's statistics: more, the fewer tokens there were.

    It follows each input's own size and the median one, since a few huge inputs can set the mean.
    """
    sizes = data.mean_squares
    typical = float(sizes.median()) + 1e-6 * float(sizes.mean()) or 1.0
    return (sizes + typical) * max(len(sizes) / max(data.tokens, 1), _LEAST_RIDGE)


def _best_fit(weight: Tensor, mask: Tensor, gram: Tensor, cross: Tensor, ridge: Tensor) -> Tensor:
    """Return the least-squares weights within `mask`, held near `weight` by each input's ridge."""
    gram = error_feedback.with_ridge(gram, ridge)
    norms = gram.diagonal().sqrt()
    gram = paged(gram.div_(norms).div_(norms[:, None]))
    weight = weight * norms
    rhs = torch.addcmul(cross / norms, weight, ridge / norms.square())
    if not mask.all():
        return refine_(weight, gram, rhs, mask).div_(norms)
    # Solved for the change, which is small, so that float error is small too.
    change = error_feedback.solve(gram, (rhs - weight @ gram).T)
    return weight.add_(change.T).div_(norms)


def _strongest_first(strengths: Tensor, group_size: int | None) -> list[Tensor]:
    """Return each group's inputs in the order to round them. The last errors are not corrected."""
    size = group_size or len(strengths)
    groups = strengths.split(size)
    order = torch.stack([group.mean() for group in groups]).argsort(descending=True, stable=True)
    return [groups[g].argsort(descending=True, stable=True) + g * size for g in order.tolist()]


def _shares(bits: int, size: int, device: torch.device) -> Tensor:
    """Return the shares of a group's range to try. Few bits and large groups clip the most."""
    step = 0.5 ** (min(bits, 6) - 1)
    clipped = min(step * math.sqrt(max(math.log2(size) - 4, 1)), 0.6)
    return torch.linspace(1 - clipped, 1 + min(step, 0.08), _SCALES, device=device)


def _sweep(
    wanted: Tensor,
    kept: Tensor,
    sizes: list[int],
    moves: Tensor,
    costs: Tensor,
    grid: Grid,
    bits: int,
) -> tuple[Tensor, Levels]:
    """Round group after group, and return the weights with the levels that they may take."""
    weight, start = wanted.clone(), 0
    shares = _shares(bits, max(sizes), wanted.device)[:, None, None]
    empty = torch.empty_like
    chosen = Levels(empty(wanted), empty(wanted), empty(wanted), bits == 1)
    for size in sizes:
        group, later = slice(start, start + size), slice(start + size, None)
        # As [1, outputs, inputs], and then each level as [inputs, scales, outputs].
        is_kept = kept[group].T[None]
        values = weight[group].T[None] * is_kept
        span = span_of(values, is_kept, shares, grid, bits)
        scale, low, high = (
            t.permute(2, 0, 1).contiguous()
            for t in pinned_levels(values, is_kept, span, grid, bits)
        )
        trials = Levels(scale.expand(size, -1, -1), low, high, bits == 1)
        rounded, errors = _try_scales(weight[group], moves[group, group], trials)
        harm = costs[group] @ errors.square().flatten(1)
        best = harm.view(errors.shape[1:]).min(0).indices.expand(size, 1, -1)
        found = (rounded, trials.scale, low, high)
        for result, tried in zip((weight, *chosen[:3]), found, strict=True):
            result[group] = tried.expand_as(errors).gather(1, best)[:, 0]
        weight[later].addmm_(moves[group, later].T, errors.gather(1, best)[:, 0])
        start += size
    return weight, chosen


def _try_scales(group: Tensor, moves: Tensor, levels: Levels) -> tuple[Tensor, Tensor]:
    """Round a group at every scale. Return the weights and errors, [inputs, scales, outputs]."""
    rounded, errors = (group.new_empty(levels.scale.shape) for _ in range(2))
    flat, moves = errors.flatten(1), moves.T.contiguous()
    errors.copy_(group[:, None])  # until its turn, an input has its adjusted weights here
    for run in error_feedback.input_ranges(len(group), _INPUTS_PER_UPDATE):
        for i in run:
            flat[i].addmv_(flat[run.start : i].T, moves[i, run.start : i])
            rounded[i] = nearest = levels.nearest(i, errors[i])
            torch.sub(nearest, errors[i], out=errors[i])
        done = slice(run.start, run.stop)
        flat[run.stop :].addmm_(moves[run.stop :, done], flat[done])
    return rounded, errors
