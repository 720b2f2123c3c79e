"""SparseGPT (Frantar and Alistarh, 2023): one-shot pruning with error feedback."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...least_squares import error_feedback
from ...least_squares.error_feedback import compensation_factors, damped
from ...least_squares.moments import Regression
from ...ops import nm_mask
from ...utils.errors import check_number, located
from ..patterns import NofM, Pattern
from .base import CRITERIA
from .calibrated import Calibrated, PruningRequest


@CRITERIA.register
@dataclass(frozen=True, kw_only=True)
class SparseGPT(Calibrated):
    """Prunes a few input columns at a time, and updates the later ones to make up for the error.

    `damping` times the mean of the Gram matrix's diagonal is added to that diagonal. The paper
    gives each run of columns the same sparsity. Here all remaining columns are ranked again before
    each run, which gives exact counts under every pattern and scope.
    """

    name = "sparsegpt"
    damping: float = 0.01

    def __post_init__(self) -> None:
        with located("SparseGPT"):
            check_number("damping", self.damping, 1e-6, 100)

    def check_pattern(self, pattern: Pattern) -> None:
        if pattern.is_structured:
            raise ValueError(
                f"criterion 'sparsegpt' chooses a few inputs at a time, which has no meaning for "
                f"whole {pattern}; use 'refit' or 'wanda'"
            )

    def solve(self, weight: Tensor, data: Regression, request: PruningRequest) -> Tensor:
        assert data.gram is not None
        moves, costs = compensation_factors(damped(data.gram, self.damping))
        pattern, columns, costs = request.pattern, weight.T.contiguous(), costs[:, None]
        scores, kept = torch.empty_like(columns), request.kept.T.contiguous()
        # At its full sparsity, N:M fixes the count in each M columns, so no ranking is needed.
        is_full_nm = isinstance(pattern, NofM) and request.sparsity == pattern.full_sparsity

        def prune_column(i: int, column: Tensor) -> Tensor:
            if is_full_nm and isinstance(pattern, NofM) and i % pattern.run == 0:
                span = slice(i, i + pattern.run)
                ranked = (columns[span].square() * costs[span]).masked_fill_(~kept[span], -1)
                kept[span] &= nm_mask(ranked.T, pattern.kept, pattern.run).T
            return column * kept[i]

        width = pattern.period[1]
        stride = math.ceil(error_feedback.INPUTS_PER_UPDATE / width) * width
        for run in error_feedback.input_ranges(len(columns), stride):
            remaining, span = slice(run.start, None), slice(run.start, run.stop)
            if not is_full_nm:
                errors = columns[remaining].square().mul_(costs[remaining])
                scores[remaining] = errors.clamp_(min=1e-37)
                kept = request.rank(scores.T, request.sparsity).T.contiguous()
            error_feedback.compensate_range_(columns, moves, run, prune_column)
            scores[span] = torch.where(kept[span], torch.inf, 0)  # later rankings must agree
        request.rank(scores.T, request.sparsity)
        return columns.T
