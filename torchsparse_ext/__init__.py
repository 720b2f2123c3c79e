"""Scheduled pruning and group quantization for PyTorch, ending in a smaller, faster model."""

from . import ops
from .backends import backend_info, use_backend
from .checkpoint import load, save
from .compressor import Compressor, compress
from .nn import (
    PackedEmbedding,
    PackedLinear,
    SparseConv1D,
    SparseConv2d,
    SparseEmbedding,
    SparseLinear,
)
from .reporting import report
from .rules import Prune, Quantize
from .schedule import Schedule

__version__ = "0.1.0"

__all__ = [
    "Compressor",
    "PackedEmbedding",
    "PackedLinear",
    "Prune",
    "Quantize",
    "Schedule",
    "SparseConv1D",
    "SparseConv2d",
    "SparseEmbedding",
    "SparseLinear",
    "backend_info",
    "compress",
    "load",
    "ops",
    "report",
    "save",
    "use_backend",
]
