"""Converts layers in place, a tie at a time, and keeps their parents off the fused paths.

A tie is the layers that share one weight. The first owns the transforms, or the packed weight.
"""

from collections.abc import Sequence

import torch
from torch import nn

from ..ops._packed_weight import PackedWeight
from ..transform import Transform
from .attention import UnfusedAttention
from .conv import PackedConv2d, SparseConv2d
from .embedding import PackedEmbedding, SparseEmbedding
from .kinds import CompressedLayer, kind_of, set_child
from .linear import PackedLinear, SparseConv1D, SparseLinear
from .packed import Description, PackedLayer
from .sparse import SparseLayer

_SPARSE: Sequence[type[SparseLayer]] = (SparseLinear, SparseConv1D, SparseConv2d, SparseEmbedding)
_PACKED: Sequence[type[PackedLayer]] = (PackedLinear, PackedConv2d, PackedEmbedding)

# The attribute of each parent that, when false, keeps it from reading its children's weights.
_FUSED_SWITCHES = {
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    nn.TransformerEncoder: "use_nested_tensor",
}
_SAVED_SWITCH = "_fused_switch_when_dense"


def add_transform(tie: Sequence[nn.Module], name: str, transform: Transform) -> None:
    for layer in tie:
        next(cls for cls in _SPARSE if cls.kind == kind_of(layer)).convert_(layer)
        set_child(layer, name, transform, owned=layer is tie[0])


def make_packed(tie: Sequence[nn.Module], packed: PackedWeight, description: Description) -> None:
    for layer in tie:
        cls = next(cls for cls in _PACKED if kind_of(layer) in cls.kinds)
        cls.convert_(layer, packed, description, owned=layer is tie[0])


@torch.no_grad()
def make_plain(tie: Sequence[SparseLayer]) -> None:
    tie[0].weight.copy_(tie[0].effective_weight())
    for layer in tie:
        layer.strip_()


def update_fused_paths(model: nn.Module) -> None:
    """Turns off each fused path that would pass over a compressed layer, and restores the rest."""
    for module in model.modules():
        if type(module) in (nn.MultiheadAttention, UnfusedAttention):
            compressed = isinstance(module.out_proj, CompressedLayer)
            module.__class__ = UnfusedAttention if compressed else nn.MultiheadAttention
        for parent, switch in _FUSED_SWITCHES.items():
            if isinstance(module, parent):
                state = vars(module)
                state[switch] = state.pop(_SAVED_SWITCH, state[switch])
                if any(isinstance(child, CompressedLayer) for child in module.modules()):
                    state[_SAVED_SWITCH], state[switch] = state[switch], False
