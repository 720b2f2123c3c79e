"""Checks that all of a block's code is a library's own.

A probe cannot see code that acts only on rare inputs, such as a clamp or a window.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from .description import NotFusable
from .transformers_library import attention_functions

_LIBRARIES = ("torch", "transformers", "torchsparse_ext")
_NO_EFFECT = ("Dropout", "DropPath", "Identity")  # in eval mode, by the end of the class's name


def is_library_class(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _LIBRARIES


def check_code(module: nn.Module, cls: type, name: str) -> None:
    """Raise NotFusable if a module of class `cls` would run any code but a library's."""
    if not is_library_class(cls):
        raise NotFusable(f"{name} is a {cls.__name__}, which may compute anything")
    methods = {key: value for key, value in vars(cls).items() if inspect.isfunction(value)}
    methods = {key: value for key, value in methods.items() if not key.startswith("__")}
    replaced = [key for key in vars(module) if key in methods or key == "forward"]
    replaced += [key for key, method in methods.items() if not _is_library_function(method)]
    if replaced:
        raise NotFusable(f"{name} has had its method {replaced[0]} replaced")
    if cls.__module__.startswith("transformers."):
        called = {key: value for method in methods.values() for key, value in _called_by(method)}
        for key, function in (called | attention_functions(module)).items():
            if not _is_library_function(function):
                raise NotFusable(f"{name} calls a replacement for {key}")


def check_roles(names: dict[nn.Module, str], described: set[Any], activation: Any) -> None:
    """Raise NotFusable if a block has a piece that its description does not account for."""
    if not isinstance(activation, nn.Module) and not _is_library_function(activation):
        raise NotFusable("its activation is a function that may compute anything")
    for module, name in names.items():
        if not (
            module._modules or module in described or type(module).__name__.endswith(_NO_EFFECT)
        ):
            raise NotFusable(f"{name} has no place in its description")


def _called_by(function: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Yield the global functions that it names, and those that they name."""
    function = inspect.unwrap(function)
    for name in function.__code__.co_names if inspect.isfunction(function) and depth else ():
        value = function.__globals__.get(name)
        if callable(value) and not isinstance(value, type) and name != "Callable":
            yield name, value
            if getattr(value, "__module__", None) == function.__module__:
                yield from _called_by(value, depth - 1)


def _is_library_function(function: Any) -> bool:
    """Return whether a library defined it. `functools.wraps` does not hide where that was."""
    namespace = getattr(function, "__globals__", None)
    home = namespace.get("__name__") if namespace else getattr(function, "__module__", None)
    return (home or "").partition(".")[0] in _LIBRARIES
