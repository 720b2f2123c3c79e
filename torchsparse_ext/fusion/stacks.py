"""Lets a stack of fused blocks run as one native call, while its parent still calls each in turn.

Inside the `forward` of a known parent, a block returns a `Deferred`: a tensor that is computed only
if something reads it. The next block adds itself to that, and the last one runs them all. Should a
new version of the library do anything else with the tensor, it is computed on the spot; and any
that is still alive when the parent returns is computed then.
"""

import threading
import weakref
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only

from ..nn.lazy_tensor import LazyTensor
from .plan import is_recorded
from .runs import Run
from .transformers_library import wants_hidden_states
from .trust import is_library_class

_ALL = slice(None)


class Deferred(LazyTensor):
    """The output of a `Run`. Taking only each sequence's first token from it skips the padding."""

    run: Run

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if func is Tensor.__getitem__ and type(args[0]) is cls and _is_first_token(args[1]):
                run = args[0].run
                if run.block.signature.is_batch_first and run.result is None:
                    return run.compute(needs_padding=False)[:, 0]
            return super().__torch_function__(func, types, args, kwargs)
        except KeyboardInterrupt:
            close_all_scopes()
            raise


def _is_first_token(index: Any) -> bool:
    is_basic = type(index) is tuple and all(type(part) in (slice, int) for part in index)
    return is_basic and index in ((_ALL, 0), (_ALL, 0, _ALL))


def computed(value: Any) -> Any:
    return value.run.output() if type(value) is Deferred else value


class _OpenScope(NamedTuple):
    blocks: set[int]  # the ids of those that may defer
    deferred: list["weakref.ref[Deferred]"]


class _OpenScopes(threading.local):
    def __init__(self) -> None:
        self.by_id: dict[int, _OpenScope] = {}


_OPEN = _OpenScopes()


def output_of(block: nn.Module, run: Run) -> Tensor:
    """Return the block's output, deferred if an open scope allows that."""
    for scope in _OPEN.by_id.values():
        if id(block) in scope.blocks and not (block._forward_hooks and is_recorded(block)):
            deferred: Any = Deferred(run.output, run.shape, run.block.dtype, run.x.device)
            deferred.run = run
            scope.deferred.append(weakref.ref(deferred))
            return deferred
    return run.output()


def close_all_scopes() -> None:
    """Call this on a KeyboardInterrupt, after which torch runs no hook."""
    _OPEN.by_id.clear()


@dataclass(eq=False)
class Scope:
    """A pair of hooks, between which blocks in the module's list at `path` may defer.

    On their parent, those are all but the last. On a model that `returns_only_logits`, it is the
    last.
    """

    path: str
    is_for_last: bool

    def attach(self, module: nn.Module) -> None:
        if not any(
            own and own.path == self.path
            for own in map(_scope_of, module._forward_pre_hooks.values())
        ):
            module.register_forward_pre_hook(self.enter, with_kwargs=True)
            module.register_forward_hook(self.leave, always_call=True, prepend=True)

    @staticmethod
    def detach_all(module: nn.Module) -> None:
        for hooks, flags in (
            (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs),
            (module._forward_hooks, module._forward_hooks_always_called),
        ):
            for key in [key for key, hook in hooks.items() if _scope_of(hook)]:
                del hooks[key], flags[key]

    def enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if is_compiling() or wants_hidden_states(module, kwargs):
            return
        stack: Any = module
        for name in self.path.split("."):
            if (stack := stack._modules.get(name)) is None:
                return
        blocks = list(stack._modules.values())
        # A block that is in the list twice must be able to defer in both places.
        refusing = {
            id(block) for block, after in pairwise(blocks) if not _takes_deferred(after, block)
        }
        last = {*map(id, blocks[-1:])}
        if not self.is_for_last:
            _OPEN.by_id[id(self)] = _OpenScope({*map(id, blocks)} - refusing - last, [])
        elif all(_is_unobserved(child, stack) for child in module._modules.values()):
            _OPEN.by_id[id(self)] = _OpenScope(last - refusing, [])

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if is_compiling() or (scope := _OPEN.by_id.pop(id(self), None)) is None or output is None:
            return None
        escaped = [computed(deferred) for ref in scope.deferred if (deferred := ref()) is not None]
        return tree_map_only(Deferred, computed, output) if escaped else None


def _scope_of(hook: Any) -> Scope | None:
    owner = getattr(hook, "__self__", None)
    return owner if isinstance(owner, Scope) else None


def _takes_deferred(block: nn.Module, before: nn.Module) -> bool:
    """Return whether it is a fused block like the one `before`, whose input no hook will see."""
    has_hook = block._forward_pre_hooks or (block._forward_hooks and is_recorded(block))
    return type(block) is type(before) and not has_hook


def _is_unobserved(module: nn.Module | None, stack: nn.Module) -> bool:
    """Return whether only a library's own code sees what passes through it, outside the stack."""
    if module is None or module is stack:
        return True
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if (
        not is_library_class(type(module))
        or "forward" in vars(module)
        or not all(map(_scope_of, hooks))
    ):
        return False
    return all(_is_unobserved(child, stack) for child in module._modules.values())
