"""The config fields that mark a folder as compressed, and the base of our two `HfQuantizer`s."""

from typing import Any

from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...model.save_guard import INTEGRATION

METHOD = "torchsparse_ext"

# Without the integration, Transformers would only warn of the unknown `quant_method`, and then
# initialize the packed layers at random. This field names the weights file, so we put a message in
# it: Transformers refuses that file name, and quotes it in the error.
TRIPWIRE = "transformers_weights"
CONFIG_FIELDS = {
    "quantization_config": {"quant_method": METHOD},
    TRIPWIRE: f"this model is compressed; import {INTEGRATION} before loading it",
}


class Config(QuantizationConfigMixin):
    """A quantization config with no settings, since the manifest is in the weights files."""

    def __init__(self, **_: Any) -> None:
        self.quant_method = METHOD


class Quantizer(HfQuantizer):
    requires_calibration = True  # so that Transformers refuses it for a dense checkpoint
    is_trainable = False

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True


def unmark_(config: Any) -> None:
    """Remove our fields from a config. In memory, a config describes the dense model."""
    found = vars(config).get("quantization_config")
    if isinstance(found, Config) or found == CONFIG_FIELDS["quantization_config"]:
        for field in CONFIG_FIELDS:
            vars(config).pop(field, None)
