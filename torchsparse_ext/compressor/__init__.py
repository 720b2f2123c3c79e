"""`compress` and the `Compressor`, which takes a model from its rules to `finalize` or `pack`."""

from .compressor import Compressor, Rules, compress, pack
from .unpacking import unpack
