"""Scheduled pruning and group quantization for PyTorch, ending in a smaller, faster model."""

import importlib
from typing import TYPE_CHECKING

from . import _old_paths, ops
from .backends import backend_info, use_backend
from .utils.private_names import check_torch

if TYPE_CHECKING:
    from .checkpoint import load, save
    from .comparison import compare
    from .compressor import Compressor, compress, pack, unpack
    from .distillation import Distillation
    from .exporting import export
    from .fusion import use_fusion
    from .nn import (
        PackedEmbedding,
        PackedLinear,
        SparseConv1D,
        SparseConv2d,
        SparseEmbedding,
        SparseLinear,
    )
    from .pruning import PST, Channels, Heads, Magnitude, Refit, Rows, SnipMomentum, SparseGPT
    from .recommendation import recommend
    from .reporting import report
    from .rules import KeepLayers, Prune, Quantize, QuantizeActivations, Schedule

check_torch()
_old_paths.install()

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
    "compare",
    "compress",
    "export",
    "load",
    "ops",
    "pack",
    "recommend",
    "report",
    "save",
    "unpack",
    "use_backend",
    "use_fusion",
]

# Importing the package registers the ops, which is all that an exported program needs. Any other
# name is fetched on its first use, from the first of these that has it.
_HOMES = (
    "pruning",
    "nn",
    "fusion",
    "rules",
    "compressor",
    "distillation",
    "checkpoint",
    "reporting",
    "exporting",
    "comparison",
    "recommendation",
)

if not TYPE_CHECKING:  # or a misspelt name would pass

    def __getattr__(name: str) -> object:
        for home in _HOMES if name in __all__ else ():
            if hasattr(module := importlib.import_module(f".{home}", __name__), name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
