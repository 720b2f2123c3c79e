"""Every patch and private name that we use of Transformers, PEFT and Lightning.

Each function says why no public hook serves, and what happens in a release that lacks the name.
The libraries are optional, so their classes and objects are passed in.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any


def require(cls: type, *names: str, library: str = "transformers") -> str:
    """Return the first of `names` that `cls` has, or raise if this release has none of them."""
    for name in names:
        if hasattr(cls, name):
            return name
    raise RuntimeError(
        f"This release of {library} has no {cls.__name__}.{names[0]}, which torchsparse_ext needs; "
        "install a release that docs/integrations.md lists as tested."
    )


def _wrap(cls: Any, name: str, wrapper: Callable[..., Any]) -> bool:
    """Send calls of a method to `wrapper(method, self, ...)`. Return whether the method exists."""
    if (method := getattr(cls, name, None)) is not None:
        setattr(cls, name, functools.wraps(method)(lambda *a, **k: wrapper(method, *a, **k)))
    return method is not None


def wrap_save_pretrained(model_class: type, wrapper: Callable[..., Any]) -> None:
    """Patch `PreTrainedModel.save_pretrained`, which must exist.

    A quantizer's hook for saving runs only for a model that was loaded with that quantizer. It is
    not given the caller's state dict, and cannot mark the config or make the save atomic.
    """
    _wrap(model_class, require(model_class, "save_pretrained"), wrapper)


@functools.cache
def wrap_trainer(transformers: Any, callback_class: type) -> bool:
    """Patch two methods for callbacks of `callback_class`. Return whether logging was patched.

    `CallbackHandler.on_log` calls their `_add_metrics` first, because Trainer calls its loggers
    before user callbacks. Without it, the metrics reach only the log history and the progress bar.

    `Trainer.train` calls `_run.end` however the run ends, because no callback is told of an error
    or an interrupt. Without `callback_handler`, a failed run's hooks stay until the next run.
    """

    def ours(handler: Any) -> list[Any]:
        return [c for c in getattr(handler, "callbacks", ()) if isinstance(c, callback_class)]

    def on_log(method: Callable[..., Any], handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        for callback in ours(handler):
            callback._add_metrics(*args, **kwargs)
        return method(handler, *args, **kwargs)

    def train(method: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(trainer, *args, **kwargs)
        finally:
            for callback in ours(getattr(trainer, "callback_handler", None)):
                callback._run.end()

    _wrap(transformers.Trainer, "train", train)
    return _wrap(getattr(transformers.trainer_callback, "CallbackHandler", None), "on_log", on_log)


def saves_only_adapter(model: Any) -> bool:
    """Return whether `save_pretrained` will save a PEFT adapter in place of the model.

    The fallback, `peft_config`, is also set on the model inside a `PeftModel`, which saves itself.
    """
    return bool(getattr(model, "_hf_peft_config_loaded", getattr(model, "peft_config", None)))


def dtype_plan(model: Any, dtype: Any) -> Mapping[str, Any]:
    """Return the dtypes, by name pattern, that override `dtype`: T5's `wo` is never float16."""
    return getattr(model, require(type(model), "_get_dtype_plan"))(dtype)


def skip_initialization(weight: Any) -> None:
    """Flag a meta weight as initialized. If the flag is ignored, that only costs a little time."""
    weight._is_hf_initialized = True


def keys_left_unsaved(model: Any) -> Collection[str]:
    """Return the keys that `save_pretrained` leaves out, as the model computes their values."""
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def ignore_in_report(model: Any, **patterns: Iterable[str]) -> dict[str, Any]:
    """Keep `missing` and `unexpected` keys out of the load report. Return what to restore after.

    Without these attributes, the report lists keys that are in fact loaded.
    """
    names = {f"_keys_to_ignore_on_load_{kind}": more for kind, more in patterns.items()}
    before = {name: getattr(model, name) for name in names if hasattr(model, name)}
    vars(model).update({name: {*(own or ()), *names[name]} for name, own in before.items()})
    return before


def register_lora_layers(config: Any, layers: Mapping[type, Callable[..., Any]]) -> None:
    """Choose the LoRA layer for each class. PEFT documents this method, but as experimental."""
    getattr(config, require(type(config), "_register_custom_module", library="peft"))(layers)


def lightning_logs_now(trainer: Any) -> bool:
    """Return whether Lightning logs at this step. No public name says; without this one, True."""
    return getattr(getattr(trainer, "_logger_connector", None), "should_update_logs", True)
