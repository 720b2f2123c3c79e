"""A callback that compresses during `Trainer`'s runs, and saving and loading with Transformers.

Importing this makes `save_pretrained` and `from_pretrained` work for packed and shrunk models. It
changes nothing for any other model.
"""

import transformers
from packaging.version import Version

from ...utils.errors import install_hint

# An installation made without the extra may have any release, and in 5.0 loading fails midway.
if Version(transformers.__version__).release < (5, 17):
    raise ImportError(
        f"This needs transformers 5.17 or later, found {transformers.__version__}; "
        f"{install_hint('transformers')}.",
        name="transformers",
    )

from . import _loading, _saving
from ._callback import CompressionCallback

__all__ = ["CompressionCallback"]

_loading.install()
_saving.install()
