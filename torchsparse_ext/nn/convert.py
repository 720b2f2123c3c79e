"""Converts layers in place between plain, training and packed, and manages their parents.

Each function takes the layers that share one weight. The first of them owns the transforms, or the
packed weight.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import nn

from ..distributed import assign_
from ..pruning import Pruning, StructuredPruning
from ..quantization import InputGrid
from ..transform import Transform
from ..utils.module_attributes import set_child, set_class
from . import weight_norm
from .compressed_reads import update_reader_
from .encoding import Packed
from .kind import CompressedLayer, Kind, kind_of, own_methods
from .kinds.attention import UnfusedAttention, is_attention, projection_layers
from .kinds.experts import BorrowedStack, stack_layers, update_experts_, why_experts_differ
from .kinds.grouped_linear import GroupedLinearKind, why_grouped_linear_differs
from .packed import PackedLayer
from .projection import Borrower
from .sparse import TRANSFORMS, SparseLayer
from .subclasses import PackedSubclassLayer, SparseSubclassLayer, probe, why_methods_see_raw_weight

# The attribute of each parent that, when false, keeps it from reading its children's weights.
_FUSED_SWITCHES = {
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    nn.TransformerEncoder: "use_nested_tensor",
}
_MIXED_IN_NAMES = {*dir(SparseLayer), *dir(PackedLayer), *TRANSFORMS, "kind", "weight_shape"}
_MIXED_IN_NAMES -= {*dir(nn.Linear), "weight"}
_SAVED_SWITCH = "_fused_switch_when_dense"


def borrowers(module: nn.Module) -> dict[str, tuple[str, nn.Module]]:
    """Return, for each parameter of `module` that is a layer's weight, that layer and its name."""
    projections = projection_layers(module).items()
    return {f"{name}_weight": (name, layer) for name, layer in projections} | stack_layers(module)


def why_not_mixable(layer: nn.Module) -> str | None:
    """Return what would go wrong if `SparseLayer` or `PackedLayer` were mixed into its class."""
    has_own_class = cast(Kind, kind_of(layer)).training_class(layer) and not own_methods(layer)
    if isinstance(layer, CompressedLayer) or has_own_class:
        return None
    if name := min(_MIXED_IN_NAMES.intersection(dir(layer)), default=None):
        return f"it has an attribute {name!r}, which a compressed layer needs; rename that"
    return why_methods_see_raw_weight(layer)


def why_probe_fails(tied: Sequence[nn.Module]) -> str | None:
    """Try each plain layer that runs code other than torch's, and return the first obstacle."""
    for layer in (layer for layer in tied if not isinstance(layer, CompressedLayer)):
        if isinstance(layer, BorrowedStack) and (reason := why_experts_differ(layer.lender)):
            return reason
        kind = kind_of(layer)
        if isinstance(kind, GroupedLinearKind) and (
            reason := why_grouped_linear_differs(layer, kind)
        ):
            return reason
        if own_methods(layer) and (reason := probe(layer).obstacle):
            return reason
    return None


def make_sparse(layer: nn.Module) -> SparseLayer:
    """Turn a plain layer into a training layer with no transforms. A training layer stays."""
    if isinstance(layer, SparseLayer):
        return layer
    if isinstance(layer, Borrower):
        layer.attach_()
    weight_norm.fold_(layer)
    kind = cast(Kind, kind_of(layer))
    if not own_methods(layer):
        return (kind.training_class(layer) or SparseLayer).convert_(layer)
    vars(layer)["is_opaque"] = not (kind.takes_indices or probe(layer).is_like_base)
    return SparseSubclassLayer.convert_(layer)


def add_transform(tied: Sequence[nn.Module], slot: str, transform: Transform) -> None:
    """Put `transform` in the attribute `slot` of the layers, and of those that shrink with them."""
    for layer in map(make_sparse, tied):
        set_child(layer, slot, transform, owned=layer is tied[0])
        if isinstance(transform, Pruning) and transform.criterion.freezes_layer:
            layer.freeze_()
    for module, side, _ in transform.dependents if isinstance(transform, StructuredPruning) else ():
        if side == "inputs":
            set_child(make_sparse(module), "input_pruning", transform, owned=False)


def make_packed(
    tied: Sequence[nn.Module], packed: Packed, inputs: Sequence[InputGrid | None]
) -> None:
    """Turn the layers into packed ones. `inputs` says how each quantizes its activations."""
    for layer, grid in zip(tied, inputs, strict=True):
        weight_norm.fold_(layer)
        ours = PackedSubclassLayer if own_methods(layer) else PackedLayer
        ours.convert_(layer, packed, grid, owned=layer is tied[0])


@torch.no_grad()
def write_back_(tied: Sequence[SparseLayer], weight: bool = True) -> None:
    """Write the effective bias, and with `weight` the effective weight, into the parameters."""
    if weight:
        assign_(tied[0].weight, tied[0].effective_weight())
    if tied[0].output_pruning is not None and (bias := tied[0].effective_bias()) is not None:
        assign_(tied[0].get_parameter("bias"), bias)


def make_plain(tied: Sequence[SparseLayer]) -> None:
    for layer in tied:
        layer.strip_()
        if isinstance(layer, Borrower):
            layer.detach_()


def update_fused_paths(model: nn.Module) -> None:
    """Reroute each parent that would skip a compressed layer's `forward`, and restore the rest."""
    for module in list(model.modules()):
        if not isinstance(module, CompressedLayer):
            weight_norm.restore_(module)
        update_experts_(module)
        update_reader_(module)
        if is_attention(module):
            set_class(module, UnfusedAttention if _is_changed(module) else nn.MultiheadAttention)
        if isinstance(peeked := module._modules.get("wo"), PackedLayer):  # T5's feed-forward block
            peeked.is_peeked_at = True
        for parent, switch in _FUSED_SWITCHES.items():
            if isinstance(module, parent):
                state = vars(module)
                state[switch] = state.pop(_SAVED_SWITCH, state[switch])
                if _is_changed(module):
                    state[_SAVED_SWITCH], state[switch] = state[switch], False


def _is_changed(parent: nn.Module) -> bool:
    """Return whether `parent` holds a compressed layer, or an attention that has lost heads."""
    return any(
        isinstance(m, CompressedLayer)
        or (isinstance(m, nn.MultiheadAttention) and m.num_heads * m.head_dim != m.embed_dim)
        for m in parent.modules()
    )
