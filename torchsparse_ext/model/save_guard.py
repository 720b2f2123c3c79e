"""Keeps Transformers from saving a packed model in a form that it would load as random weights."""

import sys
from functools import partial
from typing import Any

from torch import nn

from ..nn import PackedLayer
from .modules import is_pretrained

INTEGRATION = "torchsparse_ext.integrations.transformers"
# An attribute of a reduced stack that no config describes, and that only our loader can rebuild.
NEEDS_ORIGINAL_CONFIG = "_needs_original_config"


def has_packed_layers(model: nn.Module) -> bool:
    return any(isinstance(module, PackedLayer) for module in model.modules())


def needs_original_config(model: nn.Module) -> bool:
    return any(NEEDS_ORIGINAL_CONFIG in vars(module) for module in model.modules())


def guard_save_pretrained(model: nn.Module) -> None:
    """Make `save_pretrained` of the model and its parts raise until the integration is imported."""
    if INTEGRATION in sys.modules:
        return
    for module in model.modules():
        if is_pretrained(module) and (has_packed_layers(module) or needs_original_config(module)):
            vars(module)["save_pretrained"] = partial(_save_pretrained, module)


def _save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if INTEGRATION not in sys.modules and has_packed_layers(model):
        raise RuntimeError(
            f"This {type(model).__name__} is packed, and transformers alone would load its packed "
            f"layers back as random weights; import {INTEGRATION} before save_pretrained(), or "
            "use torchsparse_ext.save()."
        )
    if INTEGRATION not in sys.modules and needs_original_config(model):
        raise RuntimeError(
            f"No config describes the layers that this {type(model).__name__} has kept, so "
            f"transformers alone would load another model; import {INTEGRATION} before "
            "save_pretrained(), or use torchsparse_ext.save()."
        )
    return type(model).save_pretrained(model, *args, **kwargs)
