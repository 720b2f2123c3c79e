"""Makes a technique permanent, in the stored weights and their shapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...nn import SparseLayer
from ...nn.convert import update_fused_paths
from ...nn.resizing import HEAD_SIZES, narrow_, original_sizes, scaled, set_sizes_, size_of
from ...nn.sparse import TRANSFORMS
from ...ops._apply_mask import apply_mask
from ...pruning import Member, Pruning, StructuredPruning
from ...pruning.patterns import Side
from ...shrinking.width import Shrinking
from ...transform import Transform
from ...utils.errors import warn
from ...utils.module_attributes import remove_attributes, set_child
from .._shared import require
from ._layers import prepared
from ._transforms import SCORE_NAMES, Masking, Settled, WeightRounding
from .config import WEIGHTS


def replace_everywhere(model: nn.Module, old: Transform, new: Transform | None = None) -> None:
    """In the layer that owns it, in those tied to that, and in those that read its output."""
    for layer in [module for module in model.modules() if isinstance(module, SparseLayer)]:
        for slot in TRANSFORMS:
            if getattr(layer, slot) is old:
                set_child(layer, slot, new, owned=slot in layer._modules)


@torch.no_grad()
def settle_rounding(model: nn.Module, layer: Any) -> None:
    rounding: WeightRounding | None = prepared(layer, WEIGHTS)
    if rounding is None:
        return
    bits, now = rounding.target_bits, int(rounding.bits)
    if rounding.enabled and (now > bits or rounding.is_blending):
        warn(f"MoQ has not finished; cleaning takes weights straight to their {bits} target_bits.")
    if not now:
        rounding.set_(bits)
    rounded, scales = rounding.grid.round_rows(layer.matrix(), bits, rounding.noise)
    layer.weight.copy_(layer.kind.from_matrix(rounded, layer.weight.shape))
    replace_everywhere(model, rounding, Settled(rounded, bits, rounding.grid.symmetric, scales))


@torch.no_grad()
def settle_mask(model: nn.Module, layer: Any, pruning: Pruning) -> None:
    """Multiplies the mask in, switched on or not."""
    if isinstance(pruning, Masking):
        if not pruning.enabled and pruning.options.get("rank_at_offset"):
            pruning.rank_()
        pruning.enabled = True
        pruning.refresh_()
        remove_attributes(pruning.layer, SCORE_NAMES[pruning.technique])
    matrix = apply_mask(layer.matrix(), pruning.spread(pruning.mask))
    layer.weight.copy_(layer.kind.from_matrix(matrix, layer.weight.shape))
    if pruning is layer.output_pruning and layer.bias is not None:
        layer.bias.masked_fill_(~pruning.mask, 0)
    replace_everywhere(model, pruning)


def shrink(model: nn.Module, cuts: Sequence[tuple[nn.Module, StructuredPruning]]) -> None:
    """For structures whose masks are settled."""
    shrinking = Shrinking(model, cuts)
    members = [
        m
        for layer, cut in cuts
        if cut.dependents
        for m in (Member(layer, cut.side), *cut.dependents)
    ]
    for module in dict.fromkeys(member.module for member in members):
        if isinstance(module, SparseLayer):
            _before_narrowing(model, module, shrinking.kept(module).rows)
    shrinking.apply_()
    _after_narrowing(model)


def narrow_one(
    model: nn.Module, name: str, module: nn.Module, side: Side, mask: Tensor, heads: bool
) -> None:
    """Cuts one module by `mask`, leaving the others that share its units to the caller."""
    mask, size = mask.flatten().bool(), size_of(module, side) or 0
    require(
        size and size % len(mask) == 0 and (heads or size == len(mask)),
        f"{name}: a mask of {len(mask)} units does not fit its {size} {side}.",
    )
    fused = heads and side == "outputs" and size == 3 * (size_of(module, "inputs") or 0)
    parts = 3 if fused else 1
    kept = mask.repeat_interleave(size // parts // len(mask)).repeat(parts)
    if isinstance(module, SparseLayer):
        _before_narrowing(model, module, kept if side == "outputs" else None)
    narrow_(module, side, kept)
    if heads and name:
        parent = model.get_submodule(name.rpartition(".")[0])
        stale = tuple(size for size in HEAD_SIZES if size not in original_sizes(parent))
        set_sizes_(parent, scaled(parent, stale, mask))
    _after_narrowing(model)


def _before_narrowing(model: nn.Module, layer: SparseLayer, rows: Tensor | None) -> None:
    """Whatever else the layer has in its weight's shape is settled first, in the usual order."""
    settle_rounding(model, layer)
    if layer.pruning is not None:
        settle_mask(model, layer, layer.pruning)
    if rows is not None and isinstance(layer.quantization, Settled):
        layer.quantization.keep_rows_(rows)


def _after_narrowing(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Masking):
            module.weight_shape = module.layer.matrix().shape
    update_fused_paths(model)
