"""Calls back once for each step that an optimizer really takes."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


def unwrap_optimizer(optimizer: Any) -> Optimizer:
    """Accelerate's and Lightning's wrappers step the inner optimizer only when gradients are in."""
    while (inner := getattr(optimizer, "optimizer", optimizer)) is not optimizer:
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"attach needs a torch.optim.Optimizer, found {type(optimizer).__name__}; "
            "or call compressor.step() after each update."
        )
    return optimizer


class Attachment:
    """The handle that `Compressor.attach` returns."""

    def __init__(self, optimizer: Optimizer, on_step: Callable[[], None]) -> None:
        self._on_step, self._stepping = on_step, False
        self._hooks = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]

    @property
    def active(self) -> bool:
        return bool(self._hooks)

    def remove(self) -> None:
        """Stops following the optimizer."""
        while self._hooks:
            self._hooks.pop().remove()

    def _before(self, *_: Any) -> None:
        self._stepping = True

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        # A subclass that calls super().step() runs the hooks twice for one step.
        stepped, self._stepping = self._stepping, False
        # A gradient scaler always steps a fused optimizer, and tells it this way to do nothing.
        if stepped and not getattr(optimizer, "found_inf", False):
            self._on_step()
