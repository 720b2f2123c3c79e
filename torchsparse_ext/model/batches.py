"""How a batch reaches a model, and which of its tokens are padding."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .modules import unwrap

Forward = Callable[[nn.Module, Any], Any]

_READS_ENCODER = re.compile(r"(EncDecAttention|encoder_attn|cross_?att\w*)\.(self\.)?[kv]\w*$")
_IN_ENCODER = re.compile(r"(^|\.)encoder\.")


def call_with_batch(model: nn.Module, batch: Any) -> Any:
    """Call the model with a dict as keywords, or with a tuple as arguments, less its labels."""
    args, kwargs = to_device_of(model, arguments_of(model, batch))
    return model(*args, **kwargs)


def to_device_of(model: nn.Module, inputs: Any) -> Any:
    first = next(model.parameters(), None)
    return inputs if first is None else tree_map_only(Tensor, lambda t: t.to(first.device), inputs)


def arguments_of(model: nn.Module, batch: Any) -> tuple[list[Any], dict[str, Any]]:
    """Return the arguments and keywords with which `call_with_batch` calls the model."""
    if isinstance(batch, Mapping):
        return [], dict(batch)
    items = list(batch) if isinstance(batch, tuple | list) else [batch]
    parameters = inspect.signature(unwrap(model).forward).parameters
    if items and isinstance(items[0], Mapping) and _names_arguments(items[0], parameters):
        return [], dict(items[0])
    if any(p.kind is p.VAR_POSITIONAL for p in parameters.values()):
        return items, {}
    slots = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    mask_slot = parameters.get("attention_mask")
    takes_mask = mask_slot is not None and mask_slot.default is not mask_slot.empty
    if not takes_mask and not hasattr(unwrap(model), "main_input_name"):
        return items[: len(slots)], {}
    # Transformers' models each order their many optional arguments in their own way.
    required = max(1, sum(p.default is p.empty for p in slots))
    masks = [item for item in items[required:] if takes_mask and _is_mask_of(item, items[0])]
    return items[:required], {"attention_mask": masks[0]} if masks else {}


def _names_arguments(inputs: Mapping[str, Any], parameters: Mapping[str, Any]) -> bool:
    """Return whether a dict holds keywords, as a tokenizer's does, or is itself an argument."""
    return len(parameters) > 1 and next(iter(parameters)) in inputs


def _is_mask_of(item: Any, tokens: Any) -> bool:
    """Return whether `item` looks like an attention mask for `tokens`."""
    if not isinstance(item, Tensor) or item.dim() != 2 or item.shape != tokens.shape[:2]:
        return False
    return bool(((item == 0) | (item == 1)).all() and item.any(1).all())


class Padding(NamedTuple):
    """The attention masks of one call to a model: [batch, tokens], and zero at padding."""

    source: Tensor | None = None
    target: Tensor | None = None  # the decoder's, where there is an encoder too

    @staticmethod
    def of_call(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Padding":
        model = unwrap(model)
        named = {**dict(zip(inspect.signature(model.forward).parameters, args)), **kwargs}  # noqa: B905
        source, target, labels = (
            value if isinstance(value := named.get(key), Tensor) and value.dim() == 2 else None
            for key in ("attention_mask", "decoder_attention_mask", "labels")
        )
        if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            return Padding(source, source)
        return Padding(source, labels != -100 if target is None and labels is not None else target)

    def tokens(self, name: str, x: Tensor) -> Tensor:
        """Return the rows that are not padding of `x`, the [..., features] at module `name`."""
        x, kept = self._by_token(name, x)
        return (x if kept is None else x[kept]).reshape(-1, x.shape[-1])

    def zeroed(self, name: str, x: Tensor) -> tuple[Tensor, Tensor | int]:
        """Return all rows with those of padding zeroed, and the count of the others.

        Unlike `tokens`, this does not wait for a GPU.
        """
        x, kept = self._by_token(name, x)
        if kept is None:
            return x.reshape(-1, x.shape[-1]), math.prod(x.shape[:-1])
        rows = torch.where(kept[(..., *[None] * (x.dim() - 2))], x, 0)
        return rows.flatten(0, -2), kept.sum() * math.prod(x.shape[2:-1])

    def _by_token(self, name: str, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return `x`, and a mask of its first two dimensions that is false at padding, if any."""
        is_source = _IN_ENCODER.search(name) or _READS_ENCODER.search(name)
        if (mask := self.source if is_source else self.target) is None:
            return x, None
        if x.shape[:2] != mask.shape and x.shape[:2] == mask.shape[::-1]:
            mask = mask.T
        elif x.dim() == 2 and len(x) == mask.numel():
            x = x.unflatten(0, mask.shape)
        fits = x.dim() > 2 and x.shape[:2] == mask.shape
        return x, mask.to(x.device, torch.bool) if fits else None


def only_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Return the input of a call to a layer, whether it was passed by position or by name."""
    return args[0] if args else next(iter(kwargs.values()))


def logits_in(output: Any) -> list[Tensor]:
    """Return the output's entries named logits, or else its first tensor that is not a loss."""
    if isinstance(output, Mapping):
        return [t for key, t in output.items() if key.endswith("logits") and isinstance(t, Tensor)]
    first = first_tensor(getattr(output, "logits", output))
    return [] if first is None else [first]


def first_tensor(output: Any) -> Tensor | None:
    """Return the output's first floating-point tensor that is not a scalar."""
    if isinstance(output, Mapping):
        output = list(output.values())
    items = output if isinstance(output, tuple | list) else [output]
    floats = (item for item in items if isinstance(item, Tensor) and item.is_floating_point())
    return next((tensor for tensor in floats if tensor.dim()), None)
