"""Training layers, which mask and quantize their weight on the way in, and packed layers."""

from .conv import PackedConv2d, SparseConv2d
from .embedding import PackedEmbedding, SparseEmbedding
from .linear import PackedLinear, SparseConv1D, SparseLinear
from .packed import PackedLayer
from .sparse import SparseLayer

__all__ = [
    "PackedConv2d",
    "PackedEmbedding",
    "PackedLayer",
    "PackedLinear",
    "SparseConv1D",
    "SparseConv2d",
    "SparseEmbedding",
    "SparseLayer",
    "SparseLinear",
]
