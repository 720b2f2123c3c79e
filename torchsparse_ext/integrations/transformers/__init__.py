"""Compression in `Trainer`. Importing this also takes packed and shrunk models through
`save_pretrained` and `from_pretrained`, and changes nothing for any other model.
"""

from . import callback, loading, saving
from .callback import CompressionCallback

__all__ = ["CompressionCallback"]

callback.install()
loading.install()
saving.install()
