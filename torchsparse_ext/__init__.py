"""Scheduled pruning and group quantization for PyTorch, ending in a smaller, faster model."""

import importlib
from typing import TYPE_CHECKING

from . import ops
from .backends import backend_info, use_backend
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

# Imported on first use, to keep the package quick to import.
_LAZY = {"load": "checkpoint", "save": "checkpoint", "report": "reporting"}

if TYPE_CHECKING:
    from .checkpoint import load, save
    from .reporting import report
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
