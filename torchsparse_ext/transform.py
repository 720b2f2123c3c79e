"""The base of what a training layer does to its weight or its input."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .distributed import Axes, Sharding, is_sharded, local
from .distributed.ddp import Replicated
from .distributed.fsdp_buffers import GatheredBuffer

Self = TypeVar("Self", bound="Transform")
_MAX_JSON_BYTES = 1 << 16


def json_to_tensor(value: Any) -> Tensor:
    """JSON as UTF-8 bytes, which any checkpoint format can hold."""
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device="cpu")


def json_from_tensor(tensor: Tensor) -> dict[str, Any]:
    try:
        is_small = tensor.numel() <= _MAX_JSON_BYTES
        value = is_small and json.loads(bytes(tensor.to(torch.uint8).flatten().tolist()))
    except (ValueError, RuntimeError, AttributeError):
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"its settings are not a JSON object of up to {_MAX_JSON_BYTES:,} bytes")
    return value


def _seen_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (
        Sharding.of(tensor).wrap(local(tensor).view(dtype))
        if is_sharded(tensor)
        else tensor.view(dtype)
    )


def sparing_integers(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`fn` for a module's `_apply`. `Module.type`, unlike `to`, would cast masks and counts too."""

    def convert(tensor: Tensor) -> Tensor:
        converted = fn(tensor)
        is_fine = tensor.is_floating_point() or converted.dtype == tensor.dtype
        return converted if is_fine else tensor.to(converted.device)

    return convert


def count_from_tensor(name: str, tensor: Any) -> int:
    """A checkpoint's step count or width, which may have been cast to floats on its way."""
    value = tensor.item() if isinstance(tensor, Tensor) and tensor.numel() == 1 else tensor
    if not isinstance(value, int | float) or value is tensor or not 0 <= value < 2**53 or value % 1:
        raise ValueError(f"{name} should be a tensor of one count, found {value!r}")
    return int(value)


def _has_other_bools(tensor: Tensor) -> bool:
    """A file can put any byte in a bool, and torch copies it as it is."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_meta
    if not is_plain or tensor.dtype is not torch.bool or not tensor.numel():
        return False
    return int(tensor.view(torch.uint8).max()) > 1


def _do_nothing(module: nn.Module, args: Any) -> None:
    pass


class Transform(Replicated):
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

    def reset_(self) -> None:
        """Gives its tensors their first values, as when they have just left the meta device."""

    @property
    def is_meta(self) -> bool:
        return any(buffer is not None and buffer.is_meta for buffer in self._buffers.values())

    def axes(self) -> dict[str, Axes]:
        """Its parameters and its large buffers, and how each lies along [outputs, inputs]."""
        return {}

    def local_part(self: Self, sharding: Sharding) -> Self:
        """A copy for this rank's part of a weight in `sharding`. It shares what memory it can."""
        local_part = object.__new__(type(self))
        vars(local_part).update(vars(self), _parameters=dict(self._parameters))
        vars(local_part).update(_buffers=dict(self._buffers))
        for name, axes in self.axes().items():
            holder: Any = (
                local_part._parameters if name in local_part._parameters else local_part._buffers
            )
            holder[name] = sharding.operand(holder[name], axes)
        return local_part

    @torch.no_grad()
    def match_sharding_(self, sharding: Sharding, from_first_rank: bool) -> None:
        """Shard its tensors as its weight now is. Once sharded, parameters are left to FSDP."""
        if self.made_by is not None and sharding.mesh is not None:
            raise ValueError(
                f"A layer made by {self.made_by} cannot be sharded by FSDP or as a DTensor; use "
                "DDP, or compress() with the same rules."
            )
        is_first = "_followers" not in vars(self)
        followers = vars(self).setdefault("_followers", {})
        for name, axes in self.axes().items():
            tensor = getattr(self, name)
            own = sharding.along(axes, tensor.shape)
            if is_first and from_first_rank and not (is_sharded(tensor) or tensor.is_meta):
                sharding.broadcast_(tensor)
            if name in self._buffers and axes != (None,):
                self._buffers[name] = followers.setdefault(name, GatheredBuffer()).follow(
                    tensor, own
                )
            elif name in self._parameters and is_first and not is_sharded(tensor):
                self._parameters[name] = nn.Parameter(own.adopt(tensor), tensor.requires_grad)

    def check_state(self, state: dict[str, Any]) -> None:
        """Raises a ValueError unless `state`, a state dict of this module, can be loaded."""
        for name, value in state.items():
            if not isinstance(value, Tensor):
                raise ValueError(f"its {name} should be a tensor, found {type(value).__name__}")
            if _has_other_bools(value):
                raise ValueError(f"its {name} holds bytes other than true and false; it is damaged")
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
        was_meta = self.is_meta
        floats = [n for n, b in buffers.items() if b is not None and b.dtype == torch.float32]
        buffers.update({name: _seen_as(buffers[name], torch.int32) for name in floats})
        try:
            super()._apply(sparing_integers(fn), recurse)
        finally:
            buffers.update({name: _seen_as(buffers[name], torch.float32) for name in floats})
        if was_meta and not self.is_meta:
            self.reset_()
        return self
