"""Decides whether a block can run natively."""

import inspect
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_modules

from .description import Describe, NotFusable
from .native_block import to_native
from .probe import check_on_probe
from .snapshot import Snapshot
from .transformers_library import what_hook_records

# A probe cannot see code that acts only on rare inputs, so all of a block's must come from these.
_LIBRARIES = ("torch", "transformers", "torchsparse_ext")
_NO_EFFECT = ("Dropout", "DropPath", "Identity")  # in eval mode, by the end of the class's name


class Plan:
    """A block's native form, or the reason that it has none. Copies and pickles leave it out.

    It does not refer to the block, which is therefore freed as soon as its model is.
    """

    def __init__(self, block: nn.Module, plain_class: type, describe: Describe) -> None:
        names = {module: name for name, module in block.named_modules() if module is not block}
        self._children = names
        self.snapshot = Snapshot(block, plain_class)
        self._hooks = [t for m in names for t in (m._forward_hooks, m._forward_pre_hooks)]
        self.refusal: str | None = None
        try:
            self._check_code(block, plain_class)
            description = describe(block)
            self.native, self.signature = to_native(description, names), description.signature
            self._check_leaves(description.feed_forward.activation)
            check_on_probe(block, plain_class, describe)
        except NotFusable as reason:
            self.refusal = str(reason)
        except Exception as error:  # the library has changed; the block's own forward still works
            self.refusal = f"it does not fit its description ({type(error).__name__}: {error})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def obstacle(self) -> str | None:
        """Return what keeps the block from running natively at this moment, if anything."""
        if self.refusal:
            return self.refusal
        if torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), self.native.tensors)):
            return "its parameters need gradients"
        if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
            return "there is a hook on all modules"
        if any(self._hooks):
            for module, name in self._children.items():
                if module._forward_pre_hooks or is_recorded(module, allowed="hidden_states"):
                    return f"{name} has a hook"
        return None

    def _check_code(self, block: nn.Module, plain_class: type) -> None:
        for module, name in (*self._children.items(), (block, "it")):
            cls = plain_class if module is block else type(module)
            if module.training:
                raise NotFusable("it is in training mode; call eval()")
            if _library_of(cls.__module__) not in _LIBRARIES:
                raise NotFusable(f"{name} is a {cls.__name__}, which may compute anything")
            methods = {key: value for key, value in vars(cls).items() if inspect.isfunction(value)}
            replaced = [key for key in vars(module) if key in methods or key == "forward"]
            replaced += [
                key
                for key, method in methods.items()
                if not key.startswith("__") and not _is_library_function(method)
            ]
            if replaced:
                raise NotFusable(f"{name} has had its method {replaced[0]} replaced")

    def _check_leaves(self, activation: Any) -> None:
        if not isinstance(activation, nn.Module) and not _is_library_function(activation):
            raise NotFusable("its activation is a function that may compute anything")
        for module, name in self._children.items():
            is_idle = type(module).__name__.endswith(_NO_EFFECT)
            if not (module._modules or is_idle or module in self.native.modules):
                raise NotFusable(f"{name} has no place in its description")


def is_recorded(module: nn.Module, allowed: str | None = None) -> bool:
    """Return whether a forward hook would look at the module's output in this call.

    Transformers' own hooks do not count while they collect nothing, or only the `allowed` kind.
    """
    recorded: Iterable[Any] = map(what_hook_records, module._forward_hooks.values())
    return any(kinds is None or {*kinds} - {allowed} for kinds in recorded)


def _library_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def _is_library_function(function: Any) -> bool:
    """Return whether a library defined it. `functools.wraps` does not hide where that was."""
    namespace = getattr(function, "__globals__", None)
    home = namespace.get("__name__") if namespace else getattr(function, "__module__", None)
    return _library_of(home) in _LIBRARIES
