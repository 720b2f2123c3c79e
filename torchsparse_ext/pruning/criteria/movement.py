"""Movement pruning (Sanh et al., 2020): the optimizer learns a score for each weight."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed import count_nonzero
from .base import CRITERIA, Criterion, MaskState, falling_back_on_magnitude


@CRITERIA.register
@dataclass(frozen=True)
class Movement(Criterion):
    """A score gets the gradient that its entry of the mask would, so it rises as a weight grows."""

    name, signed = "movement", True

    @property
    def needs_dense_gradient(self) -> bool:
        return True

    def new_state(self, weight: Tensor, mask: Tensor) -> dict[str, Tensor]:
        return {"scores": nn.Parameter(weight.new_zeros(mask.shape))}

    def has_learned(self, state: MaskState) -> bool:
        return count_nonzero(state.scores) > 0

    def scores(self, state: MaskState, weight: Tensor) -> Tensor:
        return falling_back_on_magnitude(state, state.scores, weight)

    def with_gradients(
        self, state: MaskState, masked: Tensor, unmasked: Tensor, weight: Tensor
    ) -> Tensor:
        scores = state.spread(state.scores.reshape(state.mask.shape))
        return _ScoreGradient.apply(masked, unmasked.detach(), scores)

    def bias_with_gradients(self, state: MaskState, masked: Tensor, unmasked: Tensor) -> Tensor:
        return _ScoreGradient.apply(masked, unmasked.detach(), state.scores.flatten())


class _ScoreGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, masked: Tensor, unmasked: Tensor, scores: Tensor) -> Tensor:
        ctx.save_for_backward(unmasked)
        return masked.view_as(masked)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        return grad, None, grad * ctx.saved_tensors[0]
