"""Keeps `model.device` working in a model of Transformers whose every parameter was packed."""

from torch import nn

from ..nn import PackedLayer
from .modules import is_pretrained


def mark_device(model: nn.Module) -> None:
    """Give an empty parameter to each such model, as OLMo is, whose norms have none."""
    for module in reversed(list(filter(is_pretrained, model.modules()))):
        if next(module.parameters(), None) is None:
            for layer in [m for m in module.modules() if isinstance(m, PackedLayer)][:1]:
                layer._add_marker_()
