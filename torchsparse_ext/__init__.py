"""Scheduled pruning and group quantization for PyTorch, ending in a smaller, faster model."""

from . import ops
from .backends import backend_info, use_backend
from .checkpoint import load, save
from .compressor import Compressor, compress, pack
from .distillation import Distillation
from .nn import (
    PackedEmbedding,
    PackedLinear,
    SparseConv1D,
    SparseConv2d,
    SparseEmbedding,
    SparseLinear,
)
from .pruning import PST, Channels, Heads, Magnitude, Refit, Rows, SnipMomentum, SparseGPT
from .reporting import report
from .rules import KeepLayers, Prune, Quantize, QuantizeActivations
from .schedule import Schedule

__version__ = "0.1.0"

__all__ = [
    "PST",
    "Channels",
    "Compressor",
    "Distillation",
    "Heads",
    "KeepLayers",
    "Magnitude",
    "PackedEmbedding",
    "PackedLinear",
    "Prune",
    "Quantize",
    "QuantizeActivations",
    "Refit",
    "Rows",
    "Schedule",
    "SnipMomentum",
    "SparseConv1D",
    "SparseConv2d",
    "SparseEmbedding",
    "SparseGPT",
    "SparseLinear",
    "backend_info",
    "compress",
    "load",
    "ops",
    "pack",
    "report",
    "save",
    "use_backend",
]
