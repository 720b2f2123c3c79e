"""LoRA whose update goes through a layer's masks and quantizer, so merging changes no output."""

from typing import Any, NoReturn

from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor
from torch.func import functional_call

from ..nn import SparseConv1D, SparseConv2d, SparseEmbedding, SparseLayer, SparseLinear
from ._internals import register_lora_layers

__all__ = ["through_masks"]

# With these options, an adapter does more than add its update to the weight.
_UNSUPPORTED = ("lora_dropout", "lora_bias", "use_dora", "target_parameters")


def through_masks(config: LoraConfig) -> LoraConfig:
    """Make the adapters of `config` add to the raw weight of training layers. Return `config`.

    Plain LoRA adds a dense product to a layer's output, and merging then prunes and quantizes an
    update that was trained without either.
    """
    if type(config) is not LoraConfig:
        raise TypeError(f"through_masks takes a LoraConfig, found {type(config).__name__}.")
    for option in _UNSUPPORTED:
        if getattr(config, option, None):
            raise ValueError(f"through_masks: {option} cannot go through a mask; leave it unset.")
    register_lora_layers(config, _LAYERS)
    return config


def _refuse(layer: Any, *_: Any, target_name: str = "a layer", **__: Any) -> NoReturn:
    """Raise for a layer kind from outside this package, which would otherwise get plain LoRA."""
    kind = getattr(layer, "base_layer", layer).kind  # an earlier adapter may have wrapped it
    raise ValueError(
        f"through_masks: {target_name} is of the kind {kind.name!r}, whose mask LoRA cannot go "
        "through; leave it out of target_modules."
    )


class _ThroughMasks(lora.LoraLayer):
    def forward(self, x: Tensor, **options: Any) -> Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(x, **options)
        layer = self.get_base_layer()
        if not isinstance(layer, SparseLayer):
            raise RuntimeError(
                "This layer was finalized or packed under an adapter that goes through its mask; "
                "call merge_and_unload() before that."
            )
        adapters = [name for name in self.active_adapters if name in self.r]
        if options.get("adapter_names") or any(name in self.lora_variant for name in adapters):
            raise ValueError(
                "through_masks works with plain LoRA and one set of adapters for a batch; leave "
                "out any variant of LoRA, and adapter_names."
            )
        weight = layer.weight
        for name in adapters:
            weight = (weight + self.get_delta_weight(name)).to(weight.dtype)
        return functional_call(layer, {"weight": weight}, (x,))


class _Linear(_ThroughMasks, lora.Linear):
    def __init__(
        self, base_layer: SparseLayer, name: str, config: LoraConfig, **options: Any
    ) -> None:
        config.fan_in_fan_out = options["is_target_conv_1d_layer"] = base_layer.kind.transposed
        super().__init__(base_layer, name, config=config, **options)


class _Conv2d(_ThroughMasks, lora.Conv2d):
    pass


class _Embedding(_ThroughMasks, lora.Embedding):
    pass


_LAYERS: dict[type, Any] = {
    SparseLinear: _Linear,
    SparseConv1D: _Linear,
    SparseConv2d: _Conv2d,
    SparseEmbedding: _Embedding,
    SparseLayer: _refuse,  # last, since PEFT takes the first class that matches
}
