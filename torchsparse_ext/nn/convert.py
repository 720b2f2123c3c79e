"""Converts layers in place, a tie at a time, and keeps their parents off the fused paths.

A tie is the layers that share one weight. The first owns the transforms, or the packed weight.
"""

from collections.abc import Sequence

import torch
from torch import nn

from ..distributed import assign_
from ..pruning import Pruning, StructuredPruning
from ..quantization import InputGrid
from ..transform import Transform
from .encoding import Packed
from .kind import CompressedLayer, kind_of, set_child
from .kinds.attention import UnfusedAttention
from .kinds.conv import PackedConv2d, SparseConv2d
from .kinds.embedding import PackedEmbedding, SparseEmbedding
from .kinds.linear import PackedLinear, SparseConv1D, SparseLinear, SparseProjection
from .packed import PackedLayer
from .projection import Projection
from .sparse import SparseLayer

_SPARSE: Sequence[type[SparseLayer]] = (SparseLinear, SparseConv1D, SparseConv2d, SparseEmbedding)
_PACKED: Sequence[type[PackedLayer]] = (PackedLinear, PackedConv2d, PackedEmbedding)

# The attribute of each parent that, when false, keeps it from reading its children's weights.
_FUSED_SWITCHES = {
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    nn.TransformerEncoder: "use_nested_tensor",
}
_SAVED_SWITCH = "_fused_switch_when_dense"


def make_sparse(layer: nn.Module) -> SparseLayer:
    if isinstance(layer, Projection):
        layer.join_()
        return SparseProjection.convert_(layer)
    return next(cls for cls in _SPARSE if cls.kind == kind_of(layer)).convert_(layer)


def add_transform(tie: Sequence[nn.Module], name: str, transform: Transform) -> None:
    for layer in map(make_sparse, tie):
        set_child(layer, name, transform, owned=layer is tie[0])
        if isinstance(transform, Pruning) and transform.criterion.freezes_layer:
            layer.freeze_()
    for module, side, _ in transform.dependents if isinstance(transform, StructuredPruning) else ():
        if side == "inputs":
            set_child(make_sparse(module), "input_pruning", transform, owned=False)


def make_packed(
    tie: Sequence[nn.Module], packed: Packed, inputs: Sequence[InputGrid | None]
) -> None:
    for layer, grid in zip(tie, inputs, strict=True):
        cls = next(cls for cls in _PACKED if kind_of(layer) in cls.kinds)
        cls.convert_(layer, packed, grid, owned=layer is tie[0])


@torch.no_grad()
def settle(tie: Sequence[SparseLayer], weight: bool = True) -> None:
    """Writes the effective weight and bias into the parameters."""
    if weight:
        assign_(tie[0].weight, tie[0].effective_weight())
    if tie[0].output_pruning is not None and (bias := tie[0].effective_bias()) is not None:
        assign_(tie[0].get_parameter("bias"), bias)


def make_plain(tie: Sequence[SparseLayer]) -> None:
    for layer in tie:
        layer.strip_()
        if isinstance(layer, Projection):
            layer.leave_()


def update_fused_paths(model: nn.Module) -> None:
    """Turns off each fused path that would pass over a compressed layer, and restores the rest."""
    for module in model.modules():
        if type(module) in (nn.MultiheadAttention, UnfusedAttention):
            module.__class__ = UnfusedAttention if _is_changed(module) else nn.MultiheadAttention
        if isinstance(peeked := module._modules.get("wo"), PackedLayer):  # T5's feed-forward block
            peeked.is_peeked_at = True
        for parent, switch in _FUSED_SWITCHES.items():
            if isinstance(module, parent):
                state = vars(module)
                state[switch] = state.pop(_SAVED_SWITCH, state[switch])
                if _is_changed(module):
                    state[_SAVED_SWITCH], state[switch] = state[switch], False


def _is_changed(parent: nn.Module) -> bool:
    return any(
        isinstance(m, CompressedLayer)
        or (isinstance(m, nn.MultiheadAttention) and m.num_heads * m.head_dim != m.embed_dim)
        for m in parent.modules()
    )
