"""Delays the first masks of a model on the meta device until its weights have values."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import nn

from ..model.ties import Tie
from ..nn import SparseLayer


class MetaDeviceStart:
    """Calls `start` once: after a checkpoint with all weights, or else before their first use.

    `to_empty` gives a model memory, but nothing signals when that memory has been filled.
    """

    def __init__(self, model: nn.Module, ties: Sequence[Tie], start: Callable[[], None]) -> None:
        self._model, self._ties = model, ties
        self._start: Callable[[], None] | None = None  # a reference cycle, so dropped after use
        self._hooks = []
        if self._unloaded():
            self._start = start
            self._hooks = [
                model.register_forward_pre_hook(self._before_call),
                model.register_load_state_dict_post_hook(self._after_load),
            ]

    @property
    def is_waiting(self) -> bool:
        return bool(self._hooks)

    def start_now(self, action: str) -> None:
        """Call `start` if it is still waiting, or raise if `action` comes before the weights."""
        if self._start is None:
            return
        if unloaded := self._unloaded():
            raise ValueError(
                f"{unloaded[0] or 'the model'}: cannot {action}(), as its weight is on the meta "
                "device; call model.to_empty(device=...), and load or initialize the weights."
            )
        for layer in (cast(SparseLayer, tie.layers[0]) for tie in self._ties):
            for transform in layer.transforms().values():
                if transform.is_meta:  # as the weight was assigned by hand
                    transform.to_empty(device=layer.weight.device)
        self._start()
        self._start = None
        while self._hooks:
            self._hooks.pop().remove()

    def keep_hook_first(self) -> None:
        """Move the forward hook ahead of FSDP's, which gathers and casts weights."""
        if self._hooks:
            self._model._forward_pre_hooks.move_to_end(self._hooks[0].id, last=False)  # type: ignore[attr-defined]

    def _unloaded(self) -> list[str]:
        return [tie.name for tie in self._ties if tie.layers[0].weight.is_meta]

    def _before_call(self, model: nn.Module, args: Any) -> None:
        if not self._unloaded():
            torch.compiler.disable(self.start_now)("forward")

    def _after_load(self, model: nn.Module, keys: Any) -> None:
        if not self._unloaded() and not any(key.endswith("weight") for key in keys.missing_keys):
            self.start_now("load_state_dict")
