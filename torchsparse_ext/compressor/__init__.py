"""`compress`, and all that a compressor does from then until `finalize` or `pack`."""

from .compressor import Compressor, Rules, compress, pack

__all__ = ["Compressor", "Rules", "compress", "pack"]
