"""Compression in `Trainer`. Importing this also takes packed and shrunk models through
`save_pretrained` and `from_pretrained`, and changes nothing for any other model.
"""

from . import _callback, _loading, _saving
from ._callback import CompressionCallback

__all__ = ["CompressionCallback"]

_callback.install()
_loading.install()
_saving.install()
