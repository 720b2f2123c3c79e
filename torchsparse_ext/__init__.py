"""Scheduled pruning and group quantization for PyTorch, ending in a smaller, faster model."""

from . import ops
from .backends import backend_info, use_backend

__version__ = "0.1.0"

__all__ = ["backend_info", "ops", "use_backend"]
