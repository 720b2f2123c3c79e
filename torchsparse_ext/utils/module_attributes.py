"""Low-level changes to the attributes of a module, made without `nn.Module.__setattr__`."""

import weakref
from typing import Any

from torch import nn

COMPRESSOR_LINK = "_compressor_link"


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


def shallow_copy(module: nn.Module) -> nn.Module:
    """Return a module with the same tensors, children and hooks, in containers of its own."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        if name != COMPRESSOR_LINK:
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
