"""Scores a weight by |weight * gradient|, which estimates the change in loss from pruning it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...distributed import count_nonzero
from ...utils.errors import check_number, located
from .base import CRITERIA, Criterion, MaskState, break_ties_by_magnitude


@CRITERIA.register
@dataclass(frozen=True, kw_only=True)
class SnipMomentum(Criterion):
    """At each optimizer step, score = `momentum` * score + |weight * gradient|."""

    name, observes_gradients = "snip_momentum", True
    momentum: float = 0.9

    def __post_init__(self) -> None:
        with located("SnipMomentum"):
            check_number("momentum", self.momentum, 0, 1)

    def new_state(self, weight: Tensor, mask: Tensor) -> dict[str, Tensor]:
        return {"scores": mask.new_zeros(mask.shape, dtype=torch.float32)}

    def has_learned(self, state: MaskState) -> bool:
        return count_nonzero(state.scores) > 0

    def scores(self, state: MaskState, weight: Tensor) -> Tensor:
        return break_ties_by_magnitude(state, state.scores, weight)

    def observe(self, state: MaskState, weight: Tensor, grad: Tensor) -> None:
        saliency = state.gather((weight.float() * grad).abs_())
        # An overflow that no gradient scaler caught would otherwise stay in the scores for good.
        state.scores.mul_(self.momentum).add_(saliency.nan_to_num_(0, 0, 0))
