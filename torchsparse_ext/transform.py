"""The base class of the modules that hold a training layer's masks, scores and quantizers."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .backends.scalars import note_present_value, note_scalar, noted_scalar
from .distributed import Axes, Sharding, is_sharded, local
from .distributed.data_parallel import KnowsOriginal, is_replica
from .distributed.ddp import Replicated
from .distributed.fsdp_buffers import GatheredBuffer

Self = TypeVar("Self", bound="Transform")
Serialized = tuple[dict[str, Any] | None, dict[str, Tensor]]

_MAX_JSON_BYTES = 1 << 16


def json_to_tensor(value: Any) -> Tensor:
    """Encode `value` as a uint8 tensor of JSON, which any checkpoint format can hold."""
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


def _view_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if is_sharded(tensor):
        return Sharding.of(tensor).wrap(local(tensor).view(dtype))
    return tensor.view(dtype)


def _keeping_integers(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wrap a conversion so that masks and counts keep their dtype, which `Module.type` casts."""

    def convert(tensor: Tensor) -> Tensor:
        converted = fn(tensor)
        is_fine = tensor.is_floating_point() or converted.dtype == tensor.dtype
        return converted if is_fine else tensor.to(converted.device)

    return convert


def count_from_tensor(name: str, tensor: Any) -> int:
    """Read a step count or bit width from a checkpoint, where it may have been cast to a float."""
    value = tensor.item() if isinstance(tensor, Tensor) and tensor.numel() == 1 else tensor
    if not isinstance(value, int | float) or value is tensor or not 0 <= value < 2**53 or value % 1:
        raise ValueError(f"{name} should be a tensor of one count, found {value!r}")
    return int(value)


def _has_invalid_bools(tensor: Tensor) -> bool:
    """Return whether a bool tensor holds a byte above 1, which torch would load unchanged."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_meta
    if not is_plain or tensor.dtype is not torch.bool or not tensor.numel():
        return False
    return int(tensor.view(torch.uint8).max()) > 1


def _do_nothing(module: nn.Module, args: Any) -> None:
    pass


class Transform(Replicated, KnowsOriginal):
    """A child of a training layer that masks or quantizes its weight or its input.

    Its state is in buffers that change in place and keep their dtype through `model.half()`. Its
    settings go in the state dict too, so that a checkpoint made with other settings is refused.
    """

    enabled = True  # a layer skips a transform that is not

    def __init__(self) -> None:
        super().__init__()
        # Never called. TransformerEncoderLayer's fused path reads its children's raw weights, and
        # steps aside when any module below it has a hook: this covers layers swapped in by hand.
        self.register_forward_pre_hook(_do_nothing)

    def settings(self) -> dict[str, Any]:
        """Return, as JSON values, the options that a checkpoint must match to be loaded."""
        raise NotImplementedError

    def serialize(self, names: Mapping[nn.Module, str]) -> Serialized:
        """Return its manifest entry and its tensors for `save`, given the names of all modules.

        Raise a ValueError if `load` could not rebuild it from them.
        """
        return self.settings(), self.state_dict()

    def saved_state(self, state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """Return this transform's entries of a model's state dict, without `prefix`."""
        names = (*self._parameters, *self._buffers, "_extra_state")
        state = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
        # Where a checkpoint has none of them, `set_model_state_dict` fills in the model's own
        # tensors, and this placeholder.
        return {} if type(state.get("_extra_state")).__name__ == "_EXTRA_STATE" else state

    def restart_(self, matrix: Tensor) -> None:
        """Start over for a new weight, `matrix`, such as one from a dense checkpoint."""

    def reset_(self) -> None:
        """Give its tensors their initial values, as after leaving the meta device."""

    @property
    def is_meta(self) -> bool:
        return any(buffer is not None and buffer.is_meta for buffer in self._buffers.values())

    def axes(self) -> dict[str, Axes]:
        """Map each tensor that is sharded with the weight to its axes in [outputs, inputs]."""
        return {}

    def local_part(self: Self, sharding: Sharding) -> Self:
        """Return a shallow copy that holds this rank's part of each tensor under `sharding`."""
        local_part = object.__new__(type(self))
        vars(local_part).update(vars(self), _parameters=dict(self._parameters))
        vars(local_part).update(_buffers=dict(self._buffers))
        for name, axes in self.axes().items():
            is_parameter = name in local_part._parameters
            holder: Any = local_part._parameters if is_parameter else local_part._buffers
            holder[name] = sharding.operand(holder[name], axes)
        return local_part

    @torch.no_grad()
    def match_sharding_(self, sharding: Sharding, from_first_rank: bool) -> None:
        """Shard its tensors as its weight now is. Once sharded, parameters are left to FSDP."""
        is_first = "_gathered_buffers" not in vars(self)
        gathered = vars(self).setdefault("_gathered_buffers", {})
        for name, axes in self.axes().items():
            tensor = getattr(self, name)
            own = sharding.along(axes, tensor.shape)
            if is_first and from_first_rank and not (is_sharded(tensor) or tensor.is_meta):
                sharding.broadcast_(tensor)
            if name in self._buffers and axes != (None,):
                self._buffers[name] = gathered.setdefault(name, GatheredBuffer()).follow(
                    tensor, own
                )
            elif name in self._parameters and is_first and not is_sharded(tensor):
                self._parameters[name] = nn.Parameter(own.adopt(tensor), tensor.requires_grad)

    def check_state(self, state: dict[str, Any]) -> None:
        """Raise a ValueError unless `state`, a state dict of this module, can be loaded."""
        for name, value in state.items():
            if not isinstance(value, Tensor):
                raise ValueError(f"its {name} should be a tensor, found {type(value).__name__}")
            if _has_invalid_bools(value):
                raise ValueError(f"its {name} holds bytes other than true and false; it is damaged")
        saved = json_from_tensor(state["_extra_state"]) if "_extra_state" in state else {}
        own = json.loads(json.dumps(self.settings())) if saved else {}  # tuples become lists
        for name in (*own, *saved):
            if saved.get(name) != own.get(name):
                raise ValueError(
                    f"the checkpoint was made with {name}={saved.get(name)!r}, and this layer has "
                    f"{name}={own.get(name)!r}; compress the model with the checkpoint's rules"
                )

    def get_extra_state(self) -> Tensor:
        return json_to_tensor(self.settings())

    def set_extra_state(self, state: Tensor) -> None:
        """Ignore the saved settings: `check_state` has compared them before anything loaded."""

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.settings().items())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Transform":
        buffers: dict[str, Any] = self._buffers
        was_meta = self.is_meta
        scalars = {name: noted_scalar(b) for name, b in buffers.items() if b is not None}
        floats = [n for n, b in buffers.items() if b is not None and b.dtype == torch.float32]
        buffers.update({name: _view_as(buffers[name], torch.int32) for name in floats})
        try:
            super()._apply(_keeping_integers(fn), recurse)
        finally:
            buffers.update({name: _view_as(buffers[name], torch.float32) for name in floats})
        for name, value in scalars.items():
            note_scalar(buffers[name], value)
        if was_meta and not self.is_meta:
            self.reset_()
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        for buffer in self.buffers(recurse=False):
            note_present_value(buffer)

    def __setattr__(self, name: str, value: Any) -> None:
        if is_replica(self) and (original := self._buffers.get(name)) is not None:
            note_scalar(value, noted_scalar(original))  # `value` is a copy of it
        super().__setattr__(name, value)
