"""Stops Transformers' `Trainer` from training only the norms and biases of a packed model.

Its own check for quantized models is made as it is built, and would refuse evaluation too. No hook
tells a model that training starts, so a packed layer looks at who puts it in training mode.
"""

import inspect
import sys
from typing import Any
from weakref import WeakSet

from torch import nn

_TRAINER = "transformers.trainer"
_ACCEPTED: WeakSet[Any] = WeakSet()


def check_trainer() -> None:
    """Raise if this is called under `Trainer.train`, and its model would hardly learn."""
    if _TRAINER not in sys.modules:
        return
    frame = inspect.currentframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != (_TRAINER, "train"):
        frame = frame.f_back
    if frame is None or (trainer := frame.f_locals["self"]) in _ACCEPTED:
        return
    for name, module in trainer.model.named_modules():
        if ".modules_to_save." in name and hasattr(module, "packed_weight"):
            raise ValueError(
                f"{name} is packed, so PEFT cannot train it; call torchsparse_ext.unpack on that "
                "layer before adding the adapter."
            )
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
