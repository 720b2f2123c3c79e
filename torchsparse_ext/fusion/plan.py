"""Decides whether a block can run natively."""

from operator import attrgetter
from typing import Any

import torch
from torch import nn

from .description import Describe, NotFusable
from .native_block import to_native
from .probe import check_on_probe
from .snapshot import Snapshot
from .transformers_library import what_hook_records
from .trust import check_code, check_roles

_NEEDS_GRADIENT = attrgetter("requires_grad")


class Plan:
    """A block's native form, or the reason that it has none. Copies and pickles leave it out.

    It does not refer to the block, which is therefore freed as soon as its model is.
    """

    def __init__(self, block: nn.Module, plain_class: type, describe: Describe) -> None:
        names = {module: name for name, module in block.named_modules() if module is not block}
        self._names, self.snapshot = names, Snapshot(block, plain_class)
        self.refusal: str | None = None
        try:
            if any(module.training for module in block.modules()):
                raise NotFusable("it is in training mode; call eval()")
            for module, name in names.items():
                check_code(module, type(module), name)
            check_code(block, plain_class, "it")
            description = describe(block)
            self.native = to_native(description, names)
            check_roles(names, self.native.modules, description.feed_forward.activation)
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
        if torch.is_grad_enabled() and any(map(_NEEDS_GRADIENT, self.native.tensors)):
            return "its parameters need gradients"
        if self.snapshot.has_hooks:
            for module, name in self._names.items():
                if module._forward_pre_hooks or is_recorded(module, allowed="hidden_states"):
                    return f"{name} has a hook"
        return None


def is_recorded(module: nn.Module, allowed: str | None = None) -> bool:
    """Return whether a forward hook would look at the module's output in this call.

    Transformers' own hooks do not count while they collect nothing, or only the `allowed` kind.
    """
    recorded = map(what_hook_records, module._forward_hooks.values())
    return any(kinds is None or {*kinds} - {allowed} for kinds in recorded)
