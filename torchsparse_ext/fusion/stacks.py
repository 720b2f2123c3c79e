"""Lets a stack of fused blocks run as one native call, while its parent still calls each in turn.

Inside the `forward` of a known parent, a block returns a `Deferred`: a tensor that is computed only
if something reads it. The next block adds itself to that, and the last one runs them all. Should a
new version of the library do anything else with the tensor, it is computed on the spot.
"""

import threading
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.autograd import profiler
from torch.compiler import is_compiling

from ..nn.lazy_tensor import LazyTensor
from .calls import Call, run_natively
from .description import Signature
from .native_block import NativeBlock
from .plan import is_recorded
from .transformers_library import wants_hidden_states

_ALL = slice(None)


@dataclass
class Run:
    """Some blocks to be run on an input, all with the same other arguments."""

    x: Tensor  # batch first
    signature: Signature
    given: dict[str, Any]
    call: Call
    blocks: list[NativeBlock]

    def compute(self, needs_padding: bool = True) -> Tensor:
        if profiler._is_profiler_enabled:
            with profiler.record_function("torchsparse_ext::fused_blocks"):
                y = run_natively(self.blocks, self.x, self.call, needs_padding)
        else:
            y = run_natively(self.blocks, self.x, self.call, needs_padding)
        return y if self.signature.is_batch_first else y.transpose(0, 1).contiguous()

    @cached_property
    def output(self) -> Tensor:
        return self.compute()

    @property
    def has_run(self) -> bool:
        return "output" in vars(self)

    def can_continue_with(
        self, block: NativeBlock, signature: Signature, given: dict[str, Any]
    ) -> bool:
        last = self.blocks[-1]
        return (
            not self.has_run  # or its output may have been written to
            and signature == self.signature
            and (block.features, block.heads, block.dtype)
            == (last.features, last.heads, last.dtype)
            and given.keys() == self.given.keys()
            and all(value is self.given[name] for name, value in given.items())
        )


class Deferred(LazyTensor):
    """The output of a `Run`. Taking only each sequence's first token from it skips the padding."""

    run: Run

    @staticmethod
    def of(run: Run) -> "Deferred":
        batch, length, features = run.x.shape
        shape = run.x.shape if run.signature.is_batch_first else (length, batch, features)
        deferred: Any = Deferred(lambda: run.output, shape, run.x.dtype, run.x.device)
        deferred.run = run
        return deferred

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and type(args[0]) is cls and _is_first_token(args[1]):
            run = args[0].run
            if run.signature.is_batch_first and not run.has_run:
                return run.compute(needs_padding=False)[:, 0]
        return super().__torch_function__(func, types, args, kwargs)


def _is_first_token(index: Any) -> bool:
    is_basic = type(index) is tuple and all(type(part) in (slice, int) for part in index)
    return is_basic and index in ((_ALL, 0), (_ALL, 0, _ALL))


class _OpenCalls(threading.local):
    def __init__(self) -> None:
        self.deferring: dict[int, set[int]] = {}  # by the id of an open scope, those of its blocks


_OPEN = _OpenCalls()


def may_defer(block: nn.Module) -> bool:
    return any(id(block) in blocks for blocks in _OPEN.deferring.values())


@dataclass(eq=False)
class Scope:
    """A pair of hooks, between which the blocks in the module's list at `path` may defer.

    The last block defers only in a module that hands none of its output to the user.
    """

    path: str
    includes_last: bool

    def attach(self, module: nn.Module) -> None:
        owners = (getattr(hook, "__self__", None) for hook in module._forward_pre_hooks.values())
        if not any(isinstance(owner, Scope) and owner.path == self.path for owner in owners):
            module.register_forward_pre_hook(self.enter, with_kwargs=True)
            module.register_forward_hook(self.leave, always_call=True)

    def enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if is_compiling() or wants_hidden_states(module, kwargs):
            return
        holder: Any = module
        for name in self.path.split("."):
            holder = holder._modules.get(name)
            # A hook on the way up from the last block would be handed its deferred output.
            if holder is None or any(not _is_scope(h) for h in holder._forward_hooks.values()):
                return
        blocks = list(holder._modules.values())
        deferring = {
            id(block) for block, after in pairwise(blocks) if _takes_deferred(after, block)
        }
        _OPEN.deferring[id(self)] = deferring | {
            *map(id, blocks[-1:] if self.includes_last else ())
        }

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not is_compiling():
            _OPEN.deferring.pop(id(self), None)


def _is_scope(hook: Any) -> bool:
    return isinstance(getattr(hook, "__self__", None), Scope)


def _takes_deferred(block: nn.Module, before: nn.Module) -> bool:
    """Return whether it is a fused block like the one `before`, whose input no hook will see."""
    has_hook = block._forward_pre_hooks or (block._forward_hooks and is_recorded(block))
    return type(block) is type(before) and not has_hook
