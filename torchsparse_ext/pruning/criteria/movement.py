"""Movement pruning (Sanh et al., 2020): the optimizer learns a score for each weight."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed import count_nonzero
from .base import CRITERIA, Criterion, MaskState, break_ties_by_magnitude


@CRITERIA.register
@dataclass(frozen=True)
class Movement(Criterion):
    """Gives each score the gradient of its mask entry, so it rises as the weight grows."""

    name, signed, needs_dense_gradient = "movement", True, True

    def new_state(self, weight: Tensor, mask: Tensor) -> dict[str, Tensor]:
        return {"scores": nn.Parameter(weight.new_zeros(mask.shape))}

    def has_learned(self, state: MaskState) -> bool:
        return count_nonzero(state.scores) > 0

    def scores(self, state: MaskState, weight: Tensor) -> Tensor:
        return break_ties_by_magnitude(state, state.scores, weight)

    def with_gradients(
        self, state: MaskState, masked: Tensor, unmasked: Tensor, weight: Tensor
    ) -> Tensor:
        scores = state.spread(state.scores.reshape(state.mask.shape))
        return _ScoreGradient.apply(masked, unmasked.detach(), scores)

    def bias_with_gradients(self, state: MaskState, masked: Tensor, unmasked: Tensor) -> Tensor:
        return _ScoreGradient.apply(masked, unmasked.detach(), state.scores.flatten())


class _ScoreGradient(torch.autograd.Function):
    """Returns `masked`, and passes the gradient of the mask to `scores`."""

    @staticmethod
    def forward(ctx: Any, masked: Tensor, unmasked: Tensor, scores: Tensor) -> Tensor:
        ctx.save_for_backward(unmasked)
        return masked.view_as(masked)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        return grad, None, grad * ctx.saved_tensors[0]
