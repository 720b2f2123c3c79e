"""What fusion knows of Transformers' conventions. It never imports that library."""

import sys
from collections.abc import Callable, Collection
from typing import Any

from .description import NotFusable, Signature

# Transformers hands its keywords down to every block. These have no effect on one that is fused.
_IGNORED = frozenset(
    {"position_ids", "token_type_ids", "cache_position", "use_cache"}
    | {"output_hidden_states", "return_dict", "num_items_in_batch"}
)
_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_RECORDING = "transformers.utils.output_capturing"


def classes(**by_model: str) -> list[str]:
    """Return the full names of classes, given each under the name of its model's folder."""
    return [f"transformers.models.{m}.modeling_{m}.{name}" for m, name in by_model.items()]


def signature_of(attention: Any, takes_mask: bool = True) -> Signature:
    """Return the signature of an encoder's block whose `attention` has a config."""
    if attention.is_causal:
        raise NotFusable("it is set up as a decoder")
    mask = "attention_mask" if takes_mask else None
    return Signature(mask, uses_sdpa=_uses_sdpa(attention), ignored=_IGNORED)


def decoder_signature_of(attention: Any) -> Signature:
    if not attention.is_causal:
        raise NotFusable("it is set up as an encoder")
    return Signature(
        "attention_mask",
        uses_sdpa=_uses_sdpa(attention),
        ignored=_IGNORED,
        cache="past_key_values",
        rotary="position_embeddings",
    )


def _uses_sdpa(attention: Any) -> bool:
    implementation = attention.config._attn_implementation or "eager"
    if implementation not in ("eager", "sdpa"):
        raise NotFusable(f"its attention is {implementation!r}; use 'sdpa' or 'eager'")
    return implementation == "sdpa"


def attention_functions(module: Any) -> dict[str, Any]:
    """Return the function that is registered for the attention in a module's config, by name."""
    registry = getattr(sys.modules.get(type(module).__module__), _REGISTRY, {})
    name = getattr(vars(module).get("config"), "_attn_implementation", None)
    return {f"{name} attention": registry[name]} if name in registry else {}


def tables_behind(cls: type) -> list[Any]:
    """Return the dicts in which a user could replace a function that `cls` calls."""
    if not cls.__module__.startswith("transformers.models."):
        return []
    names = vars(sys.modules[cls.__module__])
    holders = (vars(names[_REGISTRY]), vars(type(names[_REGISTRY]))) if _REGISTRY in names else ()
    return [
        names,
        *(table for holder in holders for table in holder.values() if type(table) is dict),
    ]


def what_hook_records(hook: Callable[..., Any]) -> Collection[str] | None:
    """Return the kinds of output that a forward hook collects in this call, or None if unknown.

    The first call that asks for hidden states or attentions leaves such hooks on a model for good.
    If Transformers renames what this reads, they count as a user's hooks, which only costs speed.
    """
    if getattr(hook, "__module__", None) != _RECORDING:
        return None
    collector = getattr(sys.modules[_RECORDING], "_active_collector", None)
    if collector is None:
        return None
    return [kind for kind in collector.get() or () if not kind.startswith("_")]


def wants_hidden_states(model: Any, keywords: dict[str, Any]) -> bool:
    asked = keywords.get("output_hidden_states")
    if asked is None and "config" in vars(model):
        asked = getattr(model.config, "output_hidden_states", None)
    return bool(asked)


def returns_only_logits(cls: type) -> bool:
    """Return whether it is a model of Transformers whose output has no last hidden state."""
    is_classifier = cls.__name__.endswith(("ForSequenceClassification", "ForMultipleChoice"))
    return is_classifier and cls.__module__.startswith("transformers.models.")
