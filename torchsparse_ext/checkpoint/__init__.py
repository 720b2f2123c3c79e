"""One safetensors file for a whole model, with a versioned manifest in its metadata."""

from .loading import load
from .saving import save

__all__ = ["load", "save"]
