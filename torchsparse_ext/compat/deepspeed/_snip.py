"""snip_momentum as DeepSpeed has it from neural-compressor: its steps, ranking and limits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...model.rollback import rolled_back_on_error
from ...model.step_state import add_counter, restore_counters
from ...model.ties import find_ties
from ...nn import SparseLayer
from ...nn.convert import add_transform, update_fused_paths
from ...nn.kind import kind_of
from ...nn.kinds.conv import CONV2D
from ...nn.kinds.embedding import EMBEDDING
from ...ops import nm_mask, topk_mask
from ...ops._straight_through import straight_through
from ...pruning import Pruning, SnipMomentum, parse_pattern
from ...pruning.criteria.base import MaskState
from ...pruning.patterns import Blocks
from ...rules.schedule import Timeline
from ...utils.errors import and_more, located, warn
from .._shared import CompatTransform, checked_matrix, require
from ._layers import wrap
from ._transforms import MADE_BY
from .config import as_patterns

COUNTERS = "snip_momentum_steps"  # the finished steps, and the last whose masks are in place

_LAYER_LIMIT = 0.98


@dataclass(frozen=True)
class _Snip(SnipMomentum):
    """The stored weights are zeroed instead, so all of them keep their gradient."""

    @property
    def needs_dense_gradient(self) -> bool:
        return True

    def new_state(self, weight: Tensor, mask: Tensor) -> dict[str, Tensor]:
        return super().new_state(weight, mask) | {"is_final": mask.new_zeros(())}

    def with_gradients(
        self, state: MaskState, masked: Tensor, unmasked: Tensor, weight: Tensor
    ) -> Tensor:
        return straight_through(masked, unmasked)


class _SnipPruning(CompatTransform, Pruning):
    made_by = MADE_BY


class _Units:
    """A layer's blocks, or its runs of M. In a convolution they run along the input channels."""

    def __init__(self, layer: Any, block: tuple[int, int], candidates: int, learned: bool) -> None:
        self.layer, self.pruning, self.block = layer, layer.pruning, Blocks(*block)
        scores = self._reordered(self.pruning.scores if learned else layer.matrix().abs().float())
        self.safe = None
        if candidates:
            self.safe = nm_mask(scores, block[1] - candidates, block[1])
            scores = scores.masked_fill(self.safe, 0)
        self.scores = self.block.units(scores, None, signed=True)[0] / (block[0] * block[1])
        gone = (~self._reordered(self.pruning.mask)).float()
        self.pruned = int(self.block.units(gone, None, signed=True)[0].count_nonzero())

    def keep_(self, kept: Tensor) -> None:
        mask = self.block.expand(kept)
        mask = mask if self.safe is None else mask | self.safe
        if self.layer.kind == CONV2D:
            mask = mask.view(len(mask), -1, self.layer.weight.shape[1]).mT.flatten(1)
        self.pruning.mask.copy_(mask)
        self.pruned = kept.numel() - int(kept.count_nonzero())

    def _reordered(self, matrix: Tensor) -> Tensor:
        if self.layer.kind != CONV2D:
            return matrix
        return matrix.reshape(len(matrix), self.layer.weight.shape[1], -1).mT.flatten(1)


class Pruner:
    """Has the callbacks of neural-compressor's pruners. Its state is in the model's state dict."""

    def __init__(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        self.model, self.target = model, 1 - options["dense_ratio"]
        self.start, self.end = options["schedule_offset"], options["schedule_offset_end"]
        self.stride, self.pattern = options["schedule_offset_stride"], options["block_pattern"]
        self.is_driven = False  # by an optimizer's steps, so that the scheduler need not
        match = re.fullmatch(r"([1-9]\d*|channel)([x:])([1-9]\d*|channel)", self.pattern)
        require(
            match
            and (match[2] == "x" or ("channel" not in match[0] and int(match[1]) < int(match[3]))),
            f"snip_momentum: unknown block_pattern {self.pattern!r}; use one such as '4x1', '2:4', "
            "'channelx1' or '1xchannel'.",
        )
        assert match is not None
        self._sides = (match[1] if match[2] == "x" else "1", match[3])
        self._candidates = int(match[1]) if match[2] == ":" else 0
        self._reach = self._candidates / int(match[3]) if self._candidates else 1.0
        require(
            self.target <= self._reach + 1e-9,
            f"snip_momentum: block_pattern {self.pattern!r} removes at most {self._reach:g} of the "
            f"weights; raise dense_ratio to {1 - self._reach:g} or more.",
        )
        require(self.end > 0, "snip_momentum: schedule_offset_end must be above 0.")
        with rolled_back_on_error(model):
            self.modules = self._prepare(as_patterns(options["excluded_modules"]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for layer in self.layers.values():
            if "made_by" in vars(layer.pruning):  # version 0.1.0 pickled a plain Pruning
                layer.pruning.__class__ = _SnipPruning

    @property
    def masks(self) -> dict[str, Tensor]:
        return {name: layer.mask.to(layer.weight.dtype) for name, layer in self.layers.items()}

    @property
    def global_step(self) -> int:
        return int(self._counters[0]) if self.layers else 0

    @property
    def is_finished(self) -> bool:
        return not self.layers or int(self._counters[1]) >= self._timeline.end

    @torch.no_grad()
    def on_step_begin(self, local_step: int = 0) -> None:
        if not self.layers:
            return
        counters = self._counters
        step, handled = counters.tolist()
        if step != handled and self._timeline.updates_at(step):
            final = self.target if self.start == self.end else min(self.target, _LAYER_LIMIT)
            self._rebuild(self._timeline.value(step, 0.0, final, origin=1) or 0.0)
            self._zero_weights()
            counters[1] = step

    @torch.no_grad()
    def on_before_optimizer_step(self) -> None:
        self.is_driven = True
        for layer in self.layers.values():
            if (grad := layer.weight.grad) is not None:
                matrices = layer.matrix(), layer.kind.to_matrix(grad.to_dense())
                layer.pruning.criterion.observe(layer.pruning, *matrices)

    @torch.no_grad()
    def on_after_optimizer_step(self) -> None:
        if self.layers:
            self._zero_weights()
            self._counters[0] += 1

    @property
    def layers(self) -> dict[str, Any]:
        """Those of `modules` that are still being pruned: none after cleaning or packing."""
        return {
            name: m for name, m in self.modules.items() if getattr(m, "pruning", None) is not None
        }

    @property
    def _counters(self) -> Tensor:
        restore_counters(self.model)
        return self.model.get_buffer(COUNTERS)

    @property
    def _timeline(self) -> Timeline:
        last = self.start + (self.end - self.start) // self.stride * self.stride
        return Timeline(self.start, last, self.stride, "exponential")

    def _block(self, shape: Sequence[int]) -> tuple[int, int]:
        height, width = (
            size if side == "channel" else int(side)
            for side, size in zip(self._sides, shape, strict=True)
        )
        return height, width

    def _prepare(self, excluded: list[str]) -> dict[str, SparseLayer]:
        layers: dict[str, SparseLayer] = {}
        skipped: dict[str, str | None] = {}
        for tie in find_ties(self.model):
            names = [
                name
                for name, module in tie.members.items()
                if re.search("Linear|Conv", type(module).__name__) and kind_of(module) != EMBEDDING
                if not any(re.search(pattern, name) for pattern in excluded)
            ]
            if not names or tie.obstacle:
                skipped |= dict.fromkeys(names, tie.obstacle)
                continue
            require(
                getattr(tie.layers[0], "pruning", None) is None,
                f"{names[0]}: it is already pruned; call init_compression once.",
            )
            with located(names[0]):
                matrix = checked_matrix(tie.layers[0])
            height, width = self._block(matrix.shape)
            if len(matrix) % height or matrix.shape[1] % width:
                skipped[names[0]] = f"{list(matrix.shape)} does not divide into {self.pattern}"
                continue
            pruning = _SnipPruning(matrix, _Snip(), parse_pattern("unstructured"), "layer")
            add_transform([wrap(layer) for layer in tie.layers], "pruning", pruning)
            layers[names[0]] = wrap(tie.members[names[0]])
        for name, reason in list(skipped.items())[:1]:
            more = and_more(skipped)
            warn(f"snip_momentum leaves {name}{more} dense: {reason}.")
        if not layers:
            warn("snip_momentum has no layer to prune.")
            return layers
        add_counter(self.model, COUNTERS, [0, -1])
        update_fused_paths(self.model)
        return layers

    def _zero_weights(self) -> None:
        for layer in self.layers.values():
            layer.weight.data.masked_fill_(~layer.mask, 0)

    def _rebuild(self, sparsity: float) -> None:
        layers = self.layers.values()
        learned = any(layer.pruning.scores.any() for layer in layers)  # else magnitude stands in
        everyone = [
            _Units(m, self._block(m.matrix().shape), self._candidates, learned) for m in layers
        ]
        total = sum(units.scores.numel() for units in everyone)
        budget, wanted = (int(total * min(s / self._reach, 1)) for s in (self.target, sparsity))
        if sum(units.pruned for units in everyone) > budget:
            return
        while ranked := [units for units in everyone if not units.pruning.is_final]:
            count = wanted - sum(units.pruned for units in everyone if units.pruning.is_final)
            scores = torch.cat(
                [units.scores.flatten().to(ranked[0].scores.device) for units in ranked]
            )
            if count <= 0:
                return
            threshold = float(scores[~topk_mask(scores, max(len(scores) - count, 0))].max())
            were_limited = [self._cut(units, threshold, everyone, budget) for units in ranked]
            if not any(were_limited):
                return

    def _cut(self, units: _Units, threshold: float, everyone: list[_Units], budget: int) -> bool:
        """Prunes all up to `threshold`; or only up to a limit, for good, and then says so."""
        kept, size = units.scores > threshold, units.scores.numel()
        asked = size - int(kept.count_nonzero())
        limit = budget - sum(other.pruned for other in everyone if other is not units)
        limit = max(0, min(limit, int(size * min(_LAYER_LIMIT / self._reach, 1))))
        units.keep_(kept if asked <= limit else topk_mask(units.scores, size - limit))
        units.pruning.is_final.fill_(asked > limit)
        return asked > limit
