"""Training layers, which mask and quantize their weight on each call, and packed layers."""

from .kinds.conv import PackedConv2d, SparseConv2d
from .kinds.embedding import PackedEmbedding, SparseEmbedding
from .kinds.linear import PackedLinear, SparseConv1D, SparseLinear
from .packed import PackedLayer
from .sparse import SparseLayer
