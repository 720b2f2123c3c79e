"""How a config says that its weights are ours, and the base of our two hooks into transformers."""

from collections.abc import Mapping
from typing import Any

from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...model.save_guard import INTEGRATION

METHOD = "torchsparse_ext"

# transformers only warns of a `quant_method` that it does not know, and goes on to initialize the
# packed layers at random. A weights file by this name it refuses, and quotes the name.
TRIPWIRE = "transformers_weights"
CONFIG_FIELDS = {
    "quantization_config": {"quant_method": METHOD},
    TRIPWIRE: f"this model is compressed; import {INTEGRATION} before loading it",
}


class Config(QuantizationConfigMixin):
    """It has no settings: the manifest is in the weights files."""

    def __init__(self, **_: Any) -> None:
        self.quant_method = METHOD


class Quantizer(HfQuantizer):
    requires_calibration = True  # so that transformers refuses it for a dense checkpoint
    is_trainable = False

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True


def is_marked(fields: Mapping[str, Any]) -> bool:
    found = fields.get("quantization_config")
    return isinstance(found, Config) or found == CONFIG_FIELDS["quantization_config"]


def unmark_(config: Any) -> None:
    """A config in memory describes the dense model. Only a folder's is marked."""
    if is_marked(vars(config)):
        for field in CONFIG_FIELDS:
            vars(config).pop(field, None)
