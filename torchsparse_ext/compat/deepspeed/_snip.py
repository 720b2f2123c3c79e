"""DeepSpeed's snip_momentum pruning, with neural-compressor's schedule, ranking and limits."""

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
from ...pruning import Pruning, SnipMomentum
from ...pruning.criteria.base import MaskState
from ...pruning.patterns import Blocks, Unstructured
from ...rules.schedule import Timeline
from ...utils.errors import and_more, located, warn
from .._base_classes import CompatTransform
from .._checks import checked_matrix, require
from ._layers import convert_layer_
from ._techniques import MADE_BY
from .config import as_patterns

# A buffer of the model: the number of finished steps, and the last step that updated the masks.
COUNTERS = "snip_momentum_steps"

_LAYER_LIMIT = 0.98  # the highest sparsity that any one layer may reach


@dataclass(frozen=True)
class _Snip(SnipMomentum):
    """Gives pruned weights a gradient too, since neural-compressor only zeroes their values.

    Its state `is_final` is true once the layer has reached a limit, after which its mask is fixed.
    """

    needs_dense_gradient = True

    def new_state(self, weight: Tensor, mask: Tensor) -> dict[str, Tensor]:
        return super().new_state(weight, mask) | {"is_final": mask.new_zeros(())}

    def with_gradients(
        self, state: MaskState, masked: Tensor, unmasked: Tensor, weight: Tensor
    ) -> Tensor:
        return straight_through(masked, unmasked)


class _SnipPruning(CompatTransform, Pruning):
    made_by = MADE_BY


class _Units:
    """The scores of one layer's units: the R x C blocks of a block pattern, or the runs of N:M.

    In a convolution, units run along the input channels.
    Under N:M, `candidates` is N, how many weights of each run may be pruned; otherwise it is 0.
    """

    def __init__(self, layer: Any, block: Sequence[int], candidates: int, learned: bool) -> None:
        self.layer, self.pruning, self.block = layer, layer.pruning, Blocks(*block)
        scores = self._reordered(self.pruning.scores if learned else layer.matrix().abs().float())
        self.protected = None  # with N:M, the highest M - N of each run, which are always kept
        if candidates:
            self.protected = nm_mask(scores, block[1] - candidates, block[1])
            scores = scores.masked_fill(self.protected, 0)
        self.scores = self.block.units(scores, None, signed=True)[0] / (block[0] * block[1])
        zeros = (~self._reordered(self.pruning.mask)).float()
        self.pruned = int(self.block.units(zeros, None, signed=True)[0].count_nonzero())

    def keep_(self, kept: Tensor) -> None:
        mask = self.block.expand(kept)
        mask = mask if self.protected is None else mask | self.protected
        if self.layer.kind == CONV2D:
            mask = mask.view(len(mask), -1, self.layer.weight.shape[1]).mT.flatten(1)
        self.pruning.mask.copy_(mask)
        self.pruned = kept.numel() - int(kept.count_nonzero())

    def _reordered(self, matrix: Tensor) -> Tensor:
        if self.layer.kind != CONV2D:
            return matrix
        return matrix.reshape(len(matrix), self.layer.weight.shape[1], -1).mT.flatten(1)


class Pruner:
    """A pruner with neural-compressor's callbacks. Its state is in the model's state dict."""

    def __init__(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        self.model, self.target = model, 1 - options["dense_ratio"]
        self.start, self.end = options["schedule_offset"], options["schedule_offset_end"]
        self.stride, self.pattern = options["schedule_offset_stride"], options["block_pattern"]
        self.is_driven = False  # whether an optimizer calls it, so that the scheduler must not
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
        # The sparsity when every unit is pruned.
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
            self._update_masks(self._timeline.value(step, 0.0, final, origin=1) or 0.0)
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
        """The `modules` that are still being pruned. There are none after cleaning or packing."""
        return {name: m for name, m in self.modules.items() if getattr(m, "pruning", None)}

    @property
    def _counters(self) -> Tensor:
        restore_counters(self.model)
        return self.model.get_buffer(COUNTERS)

    @property
    def _timeline(self) -> Timeline:
        last = self.start + (self.end - self.start) // self.stride * self.stride
        return Timeline(self.start, last, self.stride, "exponential")

    def _block(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the height and width of a unit in a matrix of this shape."""
        sides = zip(self._sides, shape, strict=True)
        return tuple(size if side == "channel" else int(side) for side, size in sides)

    def _prepare(self, excluded: list[str]) -> dict[str, SparseLayer]:
        layers: dict[str, SparseLayer] = {}
        skipped: dict[str, str | None] = {}
        for tie in find_ties(self.model, basic_only=True):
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
            pruning = _SnipPruning(matrix, _Snip(), Unstructured(), "layer")
            add_transform([convert_layer_(layer) for layer in tie.layers], "pruning", pruning)
            layers[names[0]] = convert_layer_(tie.members[names[0]])
        for name, reason in list(skipped.items())[:1]:
            warn(f"snip_momentum leaves {name}{and_more(skipped)} dense: {reason}.")
        if not layers:
            warn("snip_momentum has no layer to prune.")
            return layers
        add_counter(self.model, COUNTERS, [0, -1])
        update_fused_paths(self.model)
        return layers

    def _zero_weights(self) -> None:
        for layer in self.layers.values():
            layer.weight.data.masked_fill_(~layer.mask, 0)

    def _update_masks(self, sparsity: float) -> None:
        """Prune all layers by one threshold, and repeat without any that reached a limit."""
        layers = self.layers.values()
        learned = any(layer.pruning.scores.any() for layer in layers)  # if not, rank by magnitude
        pool = [_Units(m, self._block(m.matrix().shape), self._candidates, learned) for m in layers]
        total = sum(units.scores.numel() for units in pool)
        budget, wanted = (int(total * min(s / self._reach, 1)) for s in (self.target, sparsity))
        if (spare := budget - sum(units.pruned for units in pool)) < 0:
            return
        while ranked := [units for units in pool if not units.pruning.is_final]:
            count = wanted - sum(units.pruned for units in pool if units.pruning.is_final)
            if count <= 0:
                return
            scores = torch.cat([u.scores.flatten().to(ranked[0].scores.device) for u in ranked])
            threshold = float(scores[~topk_mask(scores, max(len(scores) - count, 0))].max())
            for units in ranked:
                allowed = spare + units.pruned
                self._prune(units, threshold, allowed)
                spare = allowed - units.pruned
            if not any(units.pruning.is_final for units in ranked):
                return

    def _prune(self, units: _Units, threshold: float, allowed: int) -> None:
        """Prune the units that score up to `threshold`. At a limit, stop and fix the mask."""
        kept, size = units.scores > threshold, units.scores.numel()
        asked = size - int(kept.count_nonzero())
        limit = max(0, min(allowed, int(size * min(_LAYER_LIMIT / self._reach, 1))))
        units.keep_(kept if asked <= limit else topk_mask(units.scores, size - limit))
        units.pruning.is_final.fill_(asked > limit)
