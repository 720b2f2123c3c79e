"""Masks of whole rows, heads or channels, which shrinking can then remove."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..distributed import Sharding
from ..distributed.collectives import sum_
from ..distributed.topk import ScoreShard
from ..ops._apply_mask import apply_mask
from ..transform import Serialized
from .criteria import Criterion
from .patterns import Side, StructuredPattern, UnitScores
from .ranking import Pruning


class Member(NamedTuple):
    """A module whose outputs or inputs are the pruned units. A fused QKV layer has 3 `parts`."""

    module: nn.Module
    side: Side
    parts: int = 1


class StructuredPruning(Pruning):
    """A mask with one entry for each of `units` equal slices of a weight's rows or columns.

    Every rank holds the whole mask, however the weight is sharded.
    """

    _sharding: Sharding | None = None  # set only on a `local_part`, to the weight's sharding

    def __init__(
        self,
        like: Tensor,
        criterion: Criterion,
        pattern: StructuredPattern,
        scope: str,
        units: int,
        dependents: Sequence[Member] = (),
    ) -> None:
        self.side, self.units, self.dependents = pattern.side, units, tuple(dependents)
        size = like.shape[self.side == "inputs"]
        if size % units or (self.side == "outputs" and size != units):
            raise ValueError(f"its {size} {self.side} do not divide into {units} {pattern}")
        super().__init__(like, criterion, pattern, scope)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"units": self.units}

    def serialize(self, names: Mapping[nn.Module, str]) -> Serialized:
        if any(module not in names for module, _, _ in self.dependents):
            raise ValueError("a layer that shrinks with it is outside this module; save the model")
        entry, state = super().serialize(names)
        dependents = [{"name": names[m], "side": s, "parts": n} for m, s, n in self.dependents]
        return entry and entry | {"dependents": dependents}, state

    def kept(self, size: int, parts: int = 1) -> Tensor:
        """Expand the mask to `size` features or, on a `local_part`, to the shard's columns."""
        if self._sharding is not None:
            return self.mask.repeat_interleave(self._sharding.shape[1] // self.units)[self._box[1]]
        return self.mask[None, :, None].expand(parts, -1, size // parts // self.units).flatten()

    def masked_bias(self, bias: Tensor) -> Tensor:
        return self.criterion.bias_with_gradients(self, apply_mask(bias, self.mask), bias)

    def local_part(self, sharding: Sharding) -> "StructuredPruning":
        local_part = super().local_part(sharding)
        local_part._sharding = sharding if sharding.splits else None
        return local_part

    def ranked_part(self, weight: Tensor) -> tuple[ScoreShard, Sharding]:
        sharding = Sharding.of(weight)
        scores, kept = self.local_part(sharding).ranked_units(sharding.local_part(weight))
        return ScoreShard(scores, kept, (1, self.units), (0, 0), ()), Sharding(self.mask.shape)

    def spread(self, like_mask: Tensor) -> Tensor:
        rows, cols = self.weight_shape
        if self.side == "outputs":
            return like_mask[:, None].expand(rows, cols)[self._box]
        columns = like_mask[:, None].expand(-1, cols // self.units).flatten()
        return columns.expand(rows, cols)[self._box]

    def gather(self, like_weight: Tensor) -> Tensor:
        across = 1 if self.side == "outputs" else 0
        if self._sharding is None:
            return like_weight.mean(across, dtype=torch.float32).view(self.units, -1).mean(1)
        sums = like_weight.new_zeros(self.weight_shape[1 - across], dtype=torch.float32)
        sums[self._box[1 - across]] = like_weight.sum(across, dtype=torch.float32)
        means = sum_(sums, self._sharding.groups) / self.weight_shape[across]
        return means.view(self.units, -1).mean(1)

    def ranked_units(self, weight: Tensor) -> UnitScores:
        criterion = self.criterion
        scores = criterion.scores(self, weight)
        scores = scores if criterion.signed else scores.abs()
        scores = self.gather(scores) if scores.dim() == 2 else scores
        kept = None if criterion.regrows else self.mask
        # A layer keeps its best unit even under global scope, or no signal would get through it.
        best = (scores if kept is None else scores.masked_fill(~kept, -1)).argmax()
        return scores.index_fill(0, best, torch.inf), kept

    @property
    def _box(self) -> Any:
        """The index of this rank's shard in the whole weight."""
        return ... if self._sharding is None else self._sharding.box

    def _mask_shape(self) -> Sequence[int]:
        return (self.units,)
