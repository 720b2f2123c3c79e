"""Compression in `Trainer`. Importing this also takes packed and shrunk models through
`save_pretrained` and `from_pretrained`, and changes nothing for any other model.
"""

import transformers
from packaging.version import Version

# An installation made without the extra may have any release, and in 5.0 loading fails midway.
if Version(transformers.__version__).release < (5, 17):
    raise ImportError(
        f"This needs transformers 5.17 or later, found {transformers.__version__}: "
        "pip install 'torchsparse-ext[transformers]'",
        name="transformers",
    )

from . import _callback, _loading, _saving
from ._callback import CompressionCallback

__all__ = ["CompressionCallback"]

_callback.install()
_loading.install()
_saving.install()
