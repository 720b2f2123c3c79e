"""The transforms for DeepSpeed's sparse, row, head and channel pruning."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...pruning import Pruning, StructuredPruning
from ...pruning.criteria import Movement
from ...pruning.criteria.base import MaskState
from .._base_classes import prune_exactly_
from ._techniques import HEADS, SPARSE, TECHNIQUES, TechniqueTransform
from .utils import count_kept

SCORE_NAMES = [technique.scores for technique in TECHNIQUES.values() if technique.scores]


@dataclass(frozen=True)
class TopK(Movement):
    """DeepSpeed's method topk: movement pruning, with random initial scores kept on the layer."""

    def new_state(self, weight: Tensor, mask: Tensor) -> dict[str, Tensor]:
        return {}

    def scores(self, state: MaskState, weight: Tensor) -> Tensor:
        return state.scores.detach().reshape(state.mask.shape)


class Masking(TechniqueTransform, Pruning):
    """A mask that is fixed with the method l1, and recomputed on every use with topk."""

    layer: Any  # the layer that owns this transform

    def attach_to_(self, layer: nn.Module) -> None:
        """Register any trained scores on `layer`, and compute the first mask."""
        vars(self)["layer"] = layer  # not a child module, which would make a cycle
        if self.is_learned:
            bound = 1 / math.sqrt(math.prod(self.deepspeed_shape[1:]))
            scores = self.layer.weight.new_empty(self.deepspeed_shape).uniform_(-bound, bound)
            layer.register_parameter(TECHNIQUES[self.technique].scores, nn.Parameter(scores))
        self.compute_mask_()

    @property
    def is_learned(self) -> bool:
        return isinstance(self.criterion, TopK)

    @property
    def scores(self) -> Tensor:
        return getattr(self.layer, TECHNIQUES[self.technique].scores)

    @property
    def deepspeed_shape(self) -> tuple[int, ...]:
        """The shape that the mask and the scores have in DeepSpeed."""
        shape, units = self.layer.weight.shape, self.mask.numel()
        if self.technique in (SPARSE, HEADS):
            return tuple(shape) if self.technique == SPARSE else (1, units)
        return (units, *[1] * (len(shape) - 1))

    def deepspeed_mask(self) -> Tensor:
        return self.mask.view(self.deepspeed_shape)

    def compute_mask_(self) -> None:
        total = self.mask.numel()
        if not self.is_learned:
            self.mask.fill_(True)
        pruned = total - count_kept(self.options["dense_ratio"], total)
        prune_exactly_(self, self.layer.matrix(), pruned)

    def enable_(self) -> None:
        if not self.enabled and self.options.get("rank_at_offset"):
            self.compute_mask_()
        self.enabled = True

    def refresh_mask_(self) -> None:
        if self.is_learned and self.enabled:
            self.compute_mask_()

    def restart_(self, matrix: Tensor) -> None:
        self.compute_mask_()


class StructuredMasking(Masking, StructuredPruning):
    """A mask with one entry for each row, head or channel."""
