"""`compress`, and all that a compressor does from then until `finalize` or `pack`."""

from .compressor import GOVERNED, Compressor, Rules, compress, pack

__all__ = ["GOVERNED", "Compressor", "Rules", "compress", "pack"]
