"""Training layers with DeepSpeed's class names, attributes and state dict keys."""

from typing import Any

from torch import Tensor, nn

from ...nn import SparseConv2d, SparseEmbedding, SparseLayer, SparseLinear
from ...nn.convert import make_sparse
from ...nn.kind import kind_of
from ...nn.sparse import TRANSFORMS
from ...utils.module_attributes import remove_attributes
from .._base_classes import RerankingLayer
from .._checks import require
from ._masks import SCORE_NAMES, Masking
from ._techniques import ACTIVATIONS, CHANNELS, HEADS, ROWS, SPARSE, WEIGHTS, transform_for


def _flag(technique: str) -> property:
    """Return the property `<technique>_enabled`."""

    def get(layer: nn.Module) -> bool:
        return (transform := transform_for(layer, technique)) is not None and transform.enabled

    def set_(layer: nn.Module, value: bool) -> None:
        if (transform := transform_for(layer, technique)) is not None:
            transform.enabled = bool(value)
        else:
            require(not value, f"{layer!r} is not prepared for {technique}; see init_compression.")

    return property(get, set_)


def _mask(technique: str) -> property:
    """Return the property `<technique>_mask`."""

    def get(layer: Any) -> Tensor | None:
        if (masking := transform_for(layer, technique)) is None:
            return None
        masking.refresh_mask_()
        return masking.deepspeed_mask().to(layer.weight.dtype)

    return property(get)


class _Compress(RerankingLayer):
    """The base of DeepSpeed's layers. Its state dict holds topk's scores and l1's masks."""

    weight_quantization_enabled = _flag(WEIGHTS)
    activation_quantization_enabled = _flag(ACTIVATIONS)
    sparse_pruning_enabled, sparse_pruning_mask = _flag(SPARSE), _mask(SPARSE)
    row_pruning_enabled, row_pruning_mask = _flag(ROWS), _mask(ROWS)
    head_pruning_enabled, head_pruning_mask = _flag(HEADS), _mask(HEADS)
    channel_pruning_enabled, channel_pruning_mask = _flag(CHANNELS), _mask(CHANNELS)

    def strip_(self) -> None:
        remove_attributes(self, *SCORE_NAMES)
        super().strip_()

    def _configure(self, **options: Any) -> None:
        vars(self).update(dict.fromkeys(TRANSFORMS))

    def _fixed_masks(self, prefix: str) -> dict[str, Masking]:
        """Return the transforms whose masks are saved, by their keys in the state dict."""
        owned = [t for t in self.transforms().values() if isinstance(t, Masking)]
        return {f"{prefix}{t.technique}_mask": t for t in owned if not t.is_learned}

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, masking in self._fixed_masks(prefix).items():
            destination[key] = masking.deepspeed_mask().to(self.weight.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        maskings = self._fixed_masks(prefix)
        saved = {key: state_dict.pop(key) for key in maskings if key in state_dict}
        for key, mask in saved.items():
            found, own = list(mask.shape), list(maskings[key].deepspeed_shape)
            require(found == own, f"{key} is {found} in the checkpoint and {own} in the model.")
        super()._load_from_state_dict(state_dict, prefix, *args)
        for key, mask in saved.items():
            maskings[key].deepspeed_mask().copy_(mask)


class LinearLayer_Compress(_Compress, SparseLinear):
    """An `nn.Linear` that runs DeepSpeed's techniques."""


class Conv2dLayer_Compress(_Compress, SparseConv2d):
    """An `nn.Conv2d` that runs DeepSpeed's techniques."""


class Embedding_Compress(_Compress, SparseEmbedding):
    """An `nn.Embedding` that runs DeepSpeed's techniques."""


def convert_layer_(layer: nn.Module) -> SparseLayer:
    """Turn a layer into DeepSpeed's class in place, keeping its parameters, hooks and mode."""
    for cls in (LinearLayer_Compress, Conv2dLayer_Compress, Embedding_Compress):
        if kind_of(layer) == cls.kind:
            return cls.convert_(layer)
    return make_sparse(layer)
