"""Sparse least squares: fits each pruned layer to the outputs that it had before pruning."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...least_squares.conjugate_gradients import refine_
from ...least_squares.error_feedback import inverse_of
from ...least_squares.moments import Regression
from ...utils.errors import check_count, check_flag, check_number, located
from .base import CRITERIA
from .calibrated import Calibrated, PruningRequest, input_norms

_ADMM_PENALTY = 1.0


@CRITERIA.register
@dataclass(frozen=True, kw_only=True)
class Refit(Calibrated):
    """Fits each layer on the outputs of the pruned layers before it, so it corrects their errors.

    The mask comes from `iterations` rounds of ADMM (as in Boza, 2024) at a rising sparsity. `ridge`
    holds the weights near their old values. With `weighted`, one backward pass finds the outputs
    and the tokens that matter to the model's own output, and their errors count for more.
    """

    name = "refit"
    needs_targets = True
    iterations: int = 20
    ridge: float = 0.05
    weighted: bool = True

    def __post_init__(self) -> None:
        with located("Refit"):
            check_count("iterations", self.iterations)
            check_number("ridge", self.ridge, 1e-6, 100)
            check_flag("weighted", self.weighted)

    @property
    def needs_sensitivity(self) -> bool:
        return self.weighted

    def solve(self, weight: Tensor, data: Regression, request: PruningRequest) -> Tensor:
        assert data.gram is not None
        # With inputs of unit norm, a weight's square is the error that pruning it alone would make.
        norms = input_norms(data).square_().add_(data.noise).sqrt_()
        weight, gram = weight * norms, data.gram / norms / norms[:, None]
        cross = weight @ gram if data.cross is None else data.cross / norms
        # Fit as if the inputs, here and in the original layer, had the noise of 8-bit rounding.
        # Otherwise one that hardly varies gets a huge weight, which amplifies any later rounding.
        ridge = self.ridge + data.noise / norms.square()
        rhs = cross.addcmul_(weight, ridge)
        gram.diagonal().add_(ridge)
        importance = 1.0 if data.importance is None else data.importance[:, None]

        def rank(candidate: Tensor, progress: float) -> Tensor:
            remaining = (request.sparsity - request.current_sparsity) * (1 - progress) ** 3
            return request.rank(candidate.square().mul_(importance), request.sparsity - remaining)

        weight, mask = self._admm(weight, gram, rhs, rank)
        return refine_(weight, gram, rhs, mask).div_(norms)

    def _admm(
        self, weight: Tensor, gram: Tensor, rhs: Tensor, rank: Callable[[Tensor, float], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return a weight and its mask, by alternating a dense least-squares step and pruning."""
        shifted = gram.clone()
        shifted.diagonal().add_(_ADMM_PENALTY)
        inverse = inverse_of(shifted)
        optimum, dual = rhs @ inverse, torch.zeros_like(weight)
        for iteration in range(1, self.iterations + 1):
            dense = torch.addmm(optimum, weight.sub_(dual), inverse, alpha=_ADMM_PENALTY).add_(dual)
            mask = rank(dense, iteration / self.iterations)
            weight = dense * mask
            dual = dense.sub_(weight)
        return weight, mask
