"""What calibration asks of a criterion that chooses by data."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from ...least_squares.moments import Regression
from ..patterns import Pattern
from .base import Criterion, MaskState


class Choice(NamedTuple):
    """The mask that one layer is to get."""

    pattern: Pattern
    kept: Tensor  # the weights that it has, under all of its masks
    present: float  # the sparsity that it has
    sparsity: float  # and the one that it must reach
    # From a score for each weight, and a sparsity, to where weights stay, under all of the layer's
    # masks. The layer keeps the mask of the last call.
    rank: Callable[[Tensor, float], Tensor]


@dataclass(frozen=True)
class Calibrated(Criterion):
    """Its masks move in `Compressor.calibrate` alone, and pruned weights stay pruned."""

    needs_gram: ClassVar[bool] = True
    needs_targets: ClassVar[bool] = False  # what the model gave before this calibration

    @property
    def regrows(self) -> bool:
        return False

    @property
    def needs_sensitivity(self) -> bool:
        """Whether it weighs errors by their effect on the model's output."""
        return False

    def scores(self, state: MaskState, weight: Tensor) -> Tensor:
        """`Choice.rank` passes its scores in the place of the weight."""
        return weight

    @abstractmethod
    def solve(self, weight: Tensor, data: Regression, choice: Choice) -> Tensor:
        """Ranks at `choice.sparsity`, and returns the values for the weights that stay."""


def input_norms(data: Regression) -> Tensor:
    """With a floor, so that the weights of dead inputs still rank among themselves."""
    return (data.energy + 1e-10 * (float(data.energy.mean()) or 1.0)).sqrt()
