"""Wanda (Sun et al., 2023): calibrated pruning that leaves the kept weights as they are."""

from dataclasses import dataclass

from torch import Tensor

from ...least_squares.moments import Regression
from .base import CRITERIA
from .calibrated import Calibrated, PruningRequest, input_norms


@CRITERIA.register
@dataclass(frozen=True)
class Wanda(Calibrated):
    """Scores a weight by |weight| * the norm of its input. The paper uses `scope="row"`."""

    name = "wanda"
    needs_gram = False

    def solve(self, weight: Tensor, data: Regression, request: PruningRequest) -> Tensor:
        request.rank(weight.abs() * input_norms(data), request.sparsity)
        return weight
