"""Makes techniques permanent: writes them into the weights, and removes pruned units."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...nn import SparseLayer
from ...nn.convert import update_fused_paths
from ...nn.resizing import HEAD_SIZES, narrow_, original_sizes, scaled, set_sizes_, size_of
from ...nn.sparse import TRANSFORMS
from ...ops._apply_mask import apply_mask
from ...pruning import Pruning, StructuredPruning
from ...pruning.patterns import Side
from ...shrinking.width import ShrinkPlan
from ...utils.errors import warn
from ...utils.module_attributes import remove_attributes, set_child
from .._checks import require
from ._masks import Masking
from ._quantizers import CleanedQuantizer
from ._techniques import TECHNIQUES, WEIGHTS, transform_for


class Cleaner:
    """Makes the techniques of one model permanent, with one scan of it for all its layers."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        # A transform is held by its own layer, by tied layers and by those that read its output.
        self._holders: dict[nn.Module, list[tuple[nn.Module, str]]] = defaultdict(list)
        for layer in model.modules():
            for slot in TRANSFORMS if isinstance(layer, SparseLayer) else ():
                self._holders[getattr(layer, slot)].append((layer, slot))

    @torch.no_grad()
    def apply_quantization(self, layer: Any) -> None:
        """Overwrite the weight with its value at `target_bits`, if the layer is to be quantized."""
        if (quantizer := transform_for(layer, WEIGHTS)) is None:
            return
        grid, bits, now = quantizer.grid, quantizer.target_bits, int(quantizer.bits)
        if quantizer.enabled and (now > bits or quantizer.is_blending):
            warn(f"MoQ has not finished; cleaning quantizes straight to target_bits ({bits}).")
        if not now:
            quantizer.set_(bits)
        matrix, scales = grid.quantize_with_scales(layer.matrix(), bits, quantizer.noise)
        layer.weight.copy_(layer.kind.from_matrix(matrix, layer.weight.shape))
        self._replace(quantizer, CleanedQuantizer(matrix, bits, grid.symmetric, scales))

    @torch.no_grad()
    def apply_pruning(self, layer: Any, pruning: Pruning) -> None:
        """Zero the pruned weights and biases and remove the mask, even if it was not enabled."""
        if isinstance(pruning, Masking):
            pruning.enable_()
            pruning.refresh_mask_()
            remove_attributes(pruning.layer, TECHNIQUES[pruning.technique].scores)
        matrix = apply_mask(layer.matrix(), pruning.spread(pruning.mask))
        layer.weight.copy_(layer.kind.from_matrix(matrix, layer.weight.shape))
        if pruning is layer.output_pruning and layer.bias is not None:
            layer.bias.masked_fill_(~pruning.mask, 0)
        self._replace(pruning, None)

    def shrink(self, cuts: Sequence[tuple[nn.Module, StructuredPruning]]) -> None:
        """Remove the pruned units of each layer and its related modules, after `apply_pruning`."""
        shrinking = ShrinkPlan(self.model, cuts)
        groups = ([layer, *(d.module for d in c.dependents)] for layer, c in cuts if c.dependents)
        for module in dict.fromkeys(module for group in groups for module in group):
            if isinstance(module, SparseLayer):
                self._before_resizing(module, shrinking.kept(module).rows)
        shrinking.apply_()
        self._after_resizing()

    def shrink_one(self, name: str, module: Any, side: Side, mask: Tensor, heads: bool) -> None:
        """Remove the units that `mask` prunes from one module, but not from its related modules."""
        mask, size = mask.flatten().bool(), size_of(module, side) or 0
        require(
            size and size % len(mask) == 0 and (heads or size == len(mask)),
            f"{name}: a mask of {len(mask)} units does not fit its {size} {side}.",
        )
        is_qkv = heads and side == "outputs" and size == 3 * (size_of(module, "inputs") or 0)
        parts = 3 if is_qkv else 1
        kept = mask.repeat_interleave(size // parts // len(mask)).repeat(parts)
        if isinstance(module, SparseLayer):
            self._before_resizing(module, kept if side == "outputs" else None)
        narrow_(module, side, kept)
        if heads and name:
            parent = self.model.get_submodule(name.rpartition(".")[0])
            stale = tuple(size for size in HEAD_SIZES if size not in original_sizes(parent))
            set_sizes_(parent, scaled(parent, stale, mask))
        self._after_resizing()

    def _replace(self, old: nn.Module, new: nn.Module | None) -> None:
        for layer, slot in self._holders.pop(old, ()):
            set_child(layer, slot, new, owned=slot in layer._modules)

    def _before_resizing(self, layer: SparseLayer, rows: Tensor | None) -> None:
        """Apply quantization and sparse pruning, whose state would not fit the smaller weight."""
        self.apply_quantization(layer)
        if layer.pruning is not None:
            self.apply_pruning(layer, layer.pruning)
        if rows is not None and isinstance(layer.quantization, CleanedQuantizer):
            layer.quantization.keep_rows_(rows)

    def _after_resizing(self) -> None:
        for transform in self._holders:
            if isinstance(transform, Masking):
                transform.weight_shape = transform.layer.matrix().shape
        update_fused_paths(self.model)
