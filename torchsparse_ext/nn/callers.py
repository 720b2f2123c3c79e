"""Tells a packed layer when Transformers' `Trainer` or PEFT means to train it.

Neither has a hook for that, so the layer looks at who calls it. Trainer's own check for quantized
models is made as it is built, and would refuse evaluation too.
"""

import inspect
import sys
from typing import Any
from weakref import WeakSet

from torch import nn

_ACCEPTED: WeakSet[Any] = WeakSet()


def _caller(home: str, method: str) -> Any:
    """Return the object whose `method`, of the Python module `home`, is running now, or None."""
    frame = inspect.currentframe() if home in sys.modules else None
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != (home, method):
        frame = frame.f_back
    return frame and frame.f_locals.get("self")


def is_copied_to_be_trained() -> bool:
    """Return whether PEFT is making its trainable copy of one of `modules_to_save`."""
    return hasattr(_caller("peft.utils.other", "update"), "modules_to_save")


def is_read_for_trainable_tokens() -> bool:
    """Return whether PEFT is adding trainable tokens. It finds a tied head by its parameter."""
    return _caller("peft.tuners.trainable_tokens.layer", "update_layer") is not None


def is_adding_adapters() -> bool:
    """Return whether PEFT is adding adapters. It reads each weight 20 times, for its device."""
    return _caller("peft.tuners.tuners_utils", "inject_adapter") is not None


def check_trainer() -> None:
    """Raise if this is called under `Trainer.train`, and its model would learn only its norms."""
    if (trainer := _caller("transformers.trainer", "train")) is None or trainer in _ACCEPTED:
        return
    has_adapters = any("peft_config" in vars(module) for module in trainer.model.modules())
    if not has_adapters and (name := _packed_but_not_frozen(trainer.model)) is not None:
        raise ValueError(
            f"{name} is packed, so Trainer would leave its weight as it is, and train only what "
            "lies around it. Add a LoRA adapter with PEFT; or call torchsparse_ext.unpack(model) "
            "to train all weights; or, to train just a head, freeze the rest with "
            "requires_grad_(False)."
        )
    _ACCEPTED.add(trainer)


def _packed_but_not_frozen(module: nn.Module, name: str = "", is_frozen: bool = True) -> str | None:
    """Name a packed layer whose nearest module with any parameters has trainable ones."""
    if trainable := [parameter.requires_grad for parameter in module.parameters()]:
        is_frozen = not any(trainable)
    if hasattr(module, "packed_weight"):
        return None if is_frozen else name.lstrip(".")
    children = module.named_children()
    found = (_packed_but_not_frozen(child, f"{name}.{own}", is_frozen) for own, child in children)
    return next(filter(None, found), None)
