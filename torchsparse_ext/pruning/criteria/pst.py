"""Parameter-efficient sparse training (Li et al., 2022): only low-rank factors learn."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed import count_nonzero
from ...utils.errors import check_count, check_number, located
from .base import CRITERIA, Criterion, MaskState

# Any layer accepts a rank up to this, so that a rule's small layers do not limit its large ones.
_ALWAYS_ALLOWED_RANK = 1024


@CRITERIA.register
@dataclass(frozen=True, kw_only=True)
class PST(Criterion):
    """Freezes the layer, and trains W' = W + `scale` * U V of rank `rank` in its place.

    Weight [i, j] scores |W'| + `score_scale` * (A B) + `offset_scale` * (R[i] + C[j]), where A B
    has rank `score_rank`. `finalize` and `pack` merge the update, and unfreeze the layer.
    """

    name, signed, freezes_layer = "pst", True, True
    needs_dense_gradient = True
    rank: int = 8
    scale: float = 1.0
    score_rank: int = 8
    score_scale: float = 1.0
    offset_scale: float = 1.0

    def __post_init__(self) -> None:
        with located("PST"):
            for name in ("rank", "score_rank"):
                check_count(name, getattr(self, name))
            for name in ("scale", "score_scale", "offset_scale"):
                check_number(name, getattr(self, name))

    def new_state(self, weight: Tensor, mask: Tensor) -> dict[str, Tensor]:
        rows, cols = weight.shape
        if (rank := max(self.rank, self.score_rank)) > max(min(rows, cols), _ALWAYS_ALLOWED_RANK):
            raise ValueError(
                f"PST's rank {rank} is above that of a {rows} x {cols} weight; lower it"
            )
        factors = {
            "u": weight.new_empty(rows, self.rank).normal_(),
            "v": weight.new_zeros(self.rank, cols),
            "a": weight.new_empty(rows, self.score_rank).normal_(),
            "b": weight.new_zeros(self.score_rank, cols),
            "r": weight.new_zeros(rows),
            "c": weight.new_zeros(cols),
        }
        return {name: nn.Parameter(factor) for name, factor in factors.items()}

    def has_learned(self, state: MaskState) -> bool:
        return count_nonzero(state.v) + count_nonzero(state.b) > 0

    def updated(self, state: MaskState, weight: Tensor) -> Tensor:
        with _without_autocast(weight):
            return torch.addmm(weight, state.u * self.scale, state.v)

    def scores(self, state: MaskState, weight: Tensor) -> Tensor:
        return weight.abs().float().addmm_(*(part.float() for part in self._score_factors(state)))

    def with_gradients(
        self, state: MaskState, masked: Tensor, unmasked: Tensor, weight: Tensor
    ) -> Tensor:
        return _ScoreGradient.apply(masked, unmasked.detach(), weight, *self._score_factors(state))

    def _score_factors(self, state: MaskState) -> tuple[Tensor, Tensor]:
        """Return two thin matrices whose product is the score minus |W'|."""
        r, c = state.r[:, None] * self.offset_scale, state.c[None] * self.offset_scale
        return (
            torch.cat([state.a * self.score_scale, r, torch.ones_like(r)], 1),
            torch.cat([state.b, torch.ones_like(c), c]),
        )


def _without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    """Turn autocast off, so that the weight used in training equals the one that is merged."""
    return nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)


class _ScoreGradient(torch.autograd.Function):
    """Passes the mask's gradient to the scores |weight| + left @ right, without computing them."""

    @staticmethod
    def forward(ctx: Any, masked: Tensor, *operands: Tensor) -> Tensor:
        ctx.save_for_backward(*operands)
        return masked.view_as(masked)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unmasked, weight, left, right = ctx.saved_tensors
        grad_scores = grad * unmasked
        grad_left, grad_right = grad_scores @ right.T, left.T @ grad_scores
        return grad, None, weight.sign().mul_(grad_scores), grad_left, grad_right
