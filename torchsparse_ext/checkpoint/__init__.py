"""Saves and loads a whole model as safetensors, with a versioned manifest in the metadata."""

from .contents import Contents, StoredTensor, read_contents
from .loading import load
from .saving import save
