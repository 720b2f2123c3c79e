"""Wanda (Sun et al., 2023): magnitude times the norm of the input. No weight changes."""

from dataclasses import dataclass

from torch import Tensor

from ...least_squares.moments import Regression
from .base import CRITERIA
from .calibrated import Calibrated, Choice, input_norms


@CRITERIA.register
@dataclass(frozen=True)
class Wanda(Calibrated):
    """As published, it has scope "row"."""

    name = "wanda"
    needs_gram = False

    def solve(self, weight: Tensor, data: Regression, choice: Choice) -> Tensor:
        choice.rank(weight.abs() * input_norms(data), choice.sparsity)
        return weight
