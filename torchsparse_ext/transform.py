"""The base of what a training layer does to its weight or its input."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def json_to_tensor(value: Any) -> Tensor:
    """JSON as UTF-8 bytes, which any checkpoint format can hold."""
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device="cpu")


def json_from_tensor(tensor: Tensor) -> dict[str, Any]:
    try:
        value = json.loads(bytes(tensor.to(torch.uint8).flatten().tolist()))
    except (ValueError, RecursionError, AttributeError):
        value = None
    if not isinstance(value, dict):
        raise ValueError("its settings are not a JSON object")
    return value


def _do_nothing(module: nn.Module, args: Any) -> None:
    pass


class Transform(nn.Module):
    """Keeps its state in buffers that change in place, and its settings in the state dict too.

    Buffers keep their dtype through `model.half()`.
    """

    enabled = True  # a layer passes over a transform that is not; only `compat` switches one off
    made_by: str | None = None  # the function that alone can rebuild it, if a manifest cannot

    def __init__(self) -> None:
        super().__init__()
        # Never called. TransformerEncoderLayer's fused path reads its children's raw weights, and
        # steps aside when any module below it has a hook: this covers layers swapped in by hand.
        self.register_forward_pre_hook(_do_nothing)

    def settings(self) -> dict[str, Any]:
        """What a checkpoint must have been made with, for its state to mean the same here."""
        raise NotImplementedError

    def for_file(self) -> "Transform | None":
        """What `save` records in its place."""
        return self

    def refresh_(self) -> None:
        """Catches up with state that changes outside any step, as `compat` allows it to."""

    def restart_(self, matrix: Tensor) -> None:
        """Forgets what it knew of the layer's weight, which `matrix` has replaced."""

    def check_state(self, state: dict[str, Any]) -> None:
        """Raises a ValueError unless `state`, a state dict of this module, can be loaded."""
        saved = json_from_tensor(state["_extra_state"]) if "_extra_state" in state else {}
        own = self.settings()
        for name in [*own, *saved] if saved else []:
            if saved.get(name) != own.get(name):
                raise ValueError(
                    f"the checkpoint was made with {name}={saved.get(name)!r}, and this layer has "
                    f"{name}={own.get(name)!r}; compress the model with the checkpoint's rules"
                )

    def get_extra_state(self) -> Tensor:
        return json_to_tensor(self.settings())

    def set_extra_state(self, state: Tensor) -> None:
        """Settings are compared, by `check_state` before anything loads, and never adopted."""

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.settings().items())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Transform":
        buffers: dict[str, Any] = self._buffers
        floats = [n for n, b in buffers.items() if b is not None and b.dtype == torch.float32]
        buffers.update({name: buffers[name].view(torch.int32) for name in floats})
        try:
            return super()._apply(fn, recurse)
        finally:
            buffers.update({name: buffers[name].view(torch.float32) for name in floats})
