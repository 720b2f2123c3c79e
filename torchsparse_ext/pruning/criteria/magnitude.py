"""Magnitude pruning."""

from dataclasses import dataclass

from torch import Tensor

from ...ops._straight_through import straight_through
from ...utils.errors import check_flag, located
from .base import CRITERIA, Criterion, MaskState


@CRITERIA.register
@dataclass(frozen=True, kw_only=True)
class Magnitude(Criterion):
    """Prunes the weights with the smallest absolute values.

    With `regrow`, pruned weights keep their gradient, and return once they are large enough.
    """

    name = "magnitude"
    regrow: bool = False

    def __post_init__(self) -> None:
        with located("Magnitude"):
            check_flag("regrow", self.regrow)

    @property
    def regrows(self) -> bool:
        return self.regrow

    @property
    def needs_dense_gradient(self) -> bool:
        return self.regrow

    def scores(self, state: MaskState, weight: Tensor) -> Tensor:
        return weight

    def with_gradients(
        self, state: MaskState, masked: Tensor, unmasked: Tensor, weight: Tensor
    ) -> Tensor:
        return straight_through(masked, unmasked) if self.regrow else masked

    def bias_with_gradients(self, state: MaskState, masked: Tensor, unmasked: Tensor) -> Tensor:
        return self.with_gradients(state, masked, unmasked, unmasked)
