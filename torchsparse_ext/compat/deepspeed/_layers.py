"""Our training layers, under DeepSpeed's names and with its attributes."""

from typing import Any

from torch import Tensor, nn

from ...nn import SparseConv2d, SparseEmbedding, SparseLayer, SparseLinear
from ...nn.convert import make_sparse
from ...nn.kind import kind_of
from ...nn.sparse import TRANSFORMS
from ...utils.module_attributes import remove_attributes
from .._shared import Refreshing, require
from ._transforms import MASK_NAMES, SCORE_NAMES, SLOTS, Masking, Switched
from .config import ACTIVATIONS, CHANNELS, HEADS, ROWS, SPARSE, WEIGHTS


def prepared(module: nn.Module, technique: str) -> Any:
    """The transform that carries out `technique` on the module, or None."""
    transform = getattr(module, SLOTS[technique], None)
    return (
        transform if isinstance(transform, Switched) and transform.technique == technique else None
    )


def _flag(technique: str) -> property:
    def get(layer: nn.Module) -> bool:
        return (transform := prepared(layer, technique)) is not None and transform.enabled

    def set_(layer: nn.Module, value: bool) -> None:
        if (transform := prepared(layer, technique)) is not None:
            transform.enabled = bool(value)
        else:
            require(not value, f"{layer!r} is not prepared for {technique}; see init_compression.")

    return property(get, set_)


def _mask(technique: str) -> property:
    def get(layer: Any) -> Tensor | None:
        if (masking := prepared(layer, technique)) is None:
            return None
        masking.refresh_()
        return masking.upstream_mask().to(layer.weight.dtype)

    return property(get)


class _Compress(Refreshing):
    """A state dict has DeepSpeed's keys: the scores of topk, and the masks of l1."""

    weight_quantization_enabled = _flag(WEIGHTS)
    activation_quantization_enabled = _flag(ACTIVATIONS)
    sparse_pruning_enabled, sparse_pruning_mask = _flag(SPARSE), _mask(SPARSE)
    row_pruning_enabled, row_pruning_mask = _flag(ROWS), _mask(ROWS)
    head_pruning_enabled, head_pruning_mask = _flag(HEADS), _mask(HEADS)
    channel_pruning_enabled, channel_pruning_mask = _flag(CHANNELS), _mask(CHANNELS)

    def strip_(self) -> None:
        remove_attributes(self, *SCORE_NAMES.values())
        super().strip_()

    def _configure(self, **options: Any) -> None:
        vars(self).update(dict.fromkeys(TRANSFORMS))

    def _fixed_masks(self, prefix: str) -> dict[str, Masking]:
        owned = [t for t in self.transforms().values() if isinstance(t, Masking)]
        return {prefix + MASK_NAMES[t.technique]: t for t in owned if not t.is_learned}

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, masking in self._fixed_masks(prefix).items():
            destination[key] = masking.upstream_mask().to(self.weight.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        saved = {
            m: state_dict.pop(k) for k, m in self._fixed_masks(prefix).items() if k in state_dict
        }
        for masking, mask in saved.items():
            require(
                mask.shape == masking.upstream_shape,
                f"{prefix}{MASK_NAMES[masking.technique]} is {list(mask.shape)} in the checkpoint "
                f"and {list(masking.upstream_shape)} in the model.",
            )
        super()._load_from_state_dict(state_dict, prefix, *args)
        for masking, mask in saved.items():
            masking.mask.copy_(mask.reshape(masking.mask.shape))


class LinearLayer_Compress(_Compress, SparseLinear):
    pass


class Conv2dLayer_Compress(_Compress, SparseConv2d):
    pass


class Embedding_Compress(_Compress, SparseEmbedding):
    pass


def wrap(layer: nn.Module) -> SparseLayer:
    """In place, so the layer keeps its parameters, hooks and mode."""
    for cls in (LinearLayer_Compress, Conv2dLayer_Compress, Embedding_Compress):
        if kind_of(layer) == cls.kind:
            return cls.convert_(layer)
    return make_sparse(layer)
