"""Low-level changes to the attributes of a module, made without `nn.Module.__setattr__`."""

import weakref
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

COMPRESSOR_LINK = "_compressor_link"
_ACCELERATE_ATTRIBUTES = ("forward", "_old_forward", "_hf_hook")


class CompressorLink:
    """A module's weak reference to the compressor that is training it.

    It is copied and pickled as None, so that a copy of a model is free to get a new compressor.
    """

    def __init__(self, compressor: Any) -> None:
        self.compressor = weakref.ref(compressor)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def has_compressor(module: nn.Module) -> bool:
    """Return whether a compressor began on `module` and has not finished, even if it was freed."""
    return vars(module).get(COMPRESSOR_LINK) is not None


def compressor_of(module: nn.Module) -> Any:
    """Return the unfinished compressor of `module`, or None."""
    return vars(module)[COMPRESSOR_LINK].compressor() if has_compressor(module) else None


def _forward_attribute(module: nn.Module) -> str:
    """Name the attribute that holds what the module computes, inside any hook of Accelerate's."""
    forward = vars(module).get("forward")
    is_hook = isinstance(forward, partial) and forward.func.__module__ == "accelerate.hooks"
    return "_old_forward" if is_hook else "forward"


def has_own_forward(module: nn.Module) -> bool:
    """Return whether an attribute replaces the `forward` of the module's class."""
    own = vars(module).get(_forward_attribute(module))
    return own is not None and own != MethodType(type(module).forward, module)


def is_offloaded(module: nn.Module) -> bool:
    """Return whether Accelerate loads the module's weights only for the length of a call."""
    hook = vars(module).get("_hf_hook")
    return any(getattr(part, "offload", False) for part in getattr(hook, "hooks", [hook]))


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Change a module's class. Accelerate's hook stays, and calls the new class's `forward`."""
    name, follows_class = _forward_attribute(module), not has_own_forward(module)
    module.__class__ = cls
    if follows_class and vars(module).pop(name, None) and name != "forward":
        vars(module)[name] = MethodType(cls.forward, module)


def shallow_copy(module: nn.Module) -> nn.Module:
    """Return a module with the same tensors, children and hooks, in containers of its own.

    Accelerate's hook is left out, as it would call the original.
    """
    twin = object.__new__(type(module))
    left_out = (COMPRESSOR_LINK, *(() if has_own_forward(module) else _ACCELERATE_ATTRIBUTES))
    for name, value in vars(module).items():
        if name not in left_out:
            vars(twin)[name] = value.copy() if isinstance(value, dict | set) else value
    return twin


def set_child(module: nn.Module, name: str, child: nn.Module | None, owned: bool = True) -> None:
    """Set a child module. Unless `owned`, it is not registered, so a shared one is saved once."""
    remove_attributes(module, name)
    if owned and child is not None:
        module.add_module(name, child.train(module.training))
    else:
        vars(module)[name] = child


def remove_attributes(module: nn.Module, *names: str) -> None:
    """Remove those of the attributes, children, parameters and buffers `names` that exist."""
    for name in names:
        for container in (vars(module), module._modules, module._parameters, module._buffers):
            container.pop(name, None)
