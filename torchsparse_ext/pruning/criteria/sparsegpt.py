"""SparseGPT (Frantar and Alistarh, 2023): later inputs make up for each pruned weight."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...least_squares.error_feedback import STRIDE, damped, feedback, runs, settle_run_
from ...least_squares.moments import Regression
from ...ops import nm_mask
from ...utils.errors import check_number, located
from ..patterns import NofM, Pattern
from .base import CRITERIA
from .calibrated import Calibrated, Choice


@CRITERIA.register
@dataclass(frozen=True, kw_only=True)
class SparseGPT(Calibrated):
    """`damping` is the share of the inputs' mean square that is added to each input's.

    The paper gives each run of inputs the same sparsity. Here all that are still free are ranked
    again before each run, which gives exact counts under every pattern and scope.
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

    def solve(self, weight: Tensor, data: Regression, choice: Choice) -> Tensor:
        assert data.gram is not None
        moves, costs = feedback(damped(data.gram, self.damping))
        pattern, columns, costs = choice.pattern, weight.T.contiguous(), costs[:, None]
        scores, kept = torch.empty_like(columns), choice.kept.T.contiguous()
        is_local = isinstance(pattern, NofM) and choice.sparsity == pattern.full_sparsity

        def settle(i: int, column: Tensor) -> Tensor:
            if is_local and isinstance(pattern, NofM) and i % pattern.run == 0:
                span = slice(i, i + pattern.run)
                ranked = (columns[span].square() * costs[span]).masked_fill_(~kept[span], -1)
                kept[span] &= nm_mask(ranked.T, pattern.kept, pattern.run).T
            return column * kept[i]

        width = pattern.period[1]
        for run in runs(len(columns), math.ceil(STRIDE / width) * width):
            free, span = slice(run.start, None), slice(run.start, run.stop)
            if not is_local:
                scores[free] = columns[free].square().mul_(costs[free]).clamp_(min=1e-37)
                kept = choice.rank(scores.T, choice.sparsity).T.contiguous()
            settle_run_(columns, moves, run, settle)
            scores[span] = torch.where(kept[span], torch.inf, 0)  # settled: they rank first or last
        choice.rank(scores.T, choice.sparsity)
        return columns.T
