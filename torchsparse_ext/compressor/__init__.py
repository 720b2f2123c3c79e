"""`compress`, and all that a compressor does from then until `finalize` or `pack`."""

from .compressor import Compressor, Rules, compress, pack
