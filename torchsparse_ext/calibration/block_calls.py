"""Intercepts the calls to a model's blocks, and records their arguments."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_leaves, tree_map, tree_unflatten

from ..model.rollback import restoring
from ..utils.paging import paged_copy
from .batch import version_of

# Runs in place of a block's `forward`. It gets the block, the real call, and (args, kwargs).
Handler = Callable[[nn.Module, Callable[[], Any], Any], Any]
# The structure of a block's output: which of its leaves are not None, and how they are nested.
OutputStructure = tuple[list[bool], TreeSpec]

_RECORDING_LIMIT = 4  # a recording holds at most this many times the bytes of its first call


class Stop(BaseException):
    """Ends a run that has shown all that was wanted. No model's `except Exception` catches it."""


def stop(*_: Any, **__: Any) -> None:
    raise Stop


class BlockInterceptor:
    """The blocks that a batch calls exactly once, in the order in which they return."""

    def __init__(self, outputs: Mapping[nn.Module, OutputStructure]) -> None:
        self.outputs, self.order = outputs, list(outputs)
        self.positions: dict[Any, int] = {block: position for position, block in enumerate(outputs)}
        self._handler: Handler | None = None

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        """Wrap every block's `forward`, so that `run` can replace it in constant time."""
        with ExitStack() as undo:
            for block in self.order:
                if "forward" in vars(block):
                    undo.callback(vars(block).update, forward=block.forward)
                undo.callback(vars(block).pop, "forward", None)
                wrapper = partial(self._forward, block, block.forward)
                vars(block)["forward"] = update_wrapper(wrapper, block.forward, updated=())
            yield

    def run(self, call: Callable[[], Any], handler: Handler) -> None:
        """Make the call, with `handler` in place of the blocks, until it ends or raises `Stop`."""
        with restoring([self], "_handler"), suppress(Stop):
            self._handler = handler
            call()

    def _forward(self, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._handler is None:
            return forward(*args, **kwargs)
        return self._handler(block, partial(forward, *args, **kwargs), (args, kwargs))


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor kept on the CPU. Once it has been dropped, `values` is on the meta device."""

    values: Tensor
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "Stored":
        return Stored(paged_copy(tensor), tensor.device)

    def fetch(self) -> Tensor:
        if not self.values.is_meta:
            return self.values.to(self.device, copy=True)
        # This takes no memory, and the NaN shows in whatever is computed from it.
        nan = torch.full((), torch.nan, dtype=self.values.dtype, device=self.device)
        return nan.expand(self.values.shape)

    def dropped(self) -> "Stored":
        is_float = self.values.is_floating_point()
        return Stored(self.values.to("meta"), self.device) if is_float else self


@dataclass(frozen=True)
class _OutputOf:
    """A recorded argument that is a leaf of an earlier block's output."""

    block: nn.Module
    index: int


class _Placeholder(Tensor):
    """Stands for a block's output. The model may pass it on; any other use stops the run."""

    source: _OutputOf
    __torch_function__ = classmethod(stop)


class Recorder:
    """A handler that records the arguments of `first` and later blocks, and computes none of them.

    They return placeholders, so the recording lasts only while the model does nothing with their
    outputs but pass them on. The blocks before `first` go to `handler`.
    """

    def __init__(self, blocks: BlockInterceptor, first: nn.Module, handler: Handler) -> None:
        self._blocks, self._first, self._handler = blocks, first, handler
        self.arguments: dict[nn.Module, Any] = {}
        self._placeholders: list[Tensor] = []
        # By id and version, so that a mask is stored once. Holding the tensor keeps its id unique.
        self._tensors: dict[tuple[int, int], tuple[Tensor, Stored]] = {}
        self._nbytes = self._limit = 0

    def __call__(self, block: nn.Module, forward: Callable[[], Any], arguments: Any) -> Any:
        if not self.arguments and block is not self._first:
            return self._handler(block, forward, arguments)
        positions = self._blocks.positions
        if positions[block] != positions[self._first] + len(self.arguments):
            raise Stop
        arguments = tree_map(self._recorded, arguments)
        if not self.arguments:
            self._limit = _RECORDING_LIMIT * self._nbytes
        if self._nbytes > self._limit:
            raise Stop
        self.arguments[block] = arguments
        present, spec = self._blocks.outputs[block]
        leaves = [self._placeholder(block, i) if one else None for i, one in enumerate(present)]
        return tree_unflatten(leaves, spec)

    def close(self) -> None:
        """Turn the placeholders into ordinary tensors, since a user's hook may have kept one."""
        for placeholder in self._placeholders:
            placeholder.__class__ = Tensor

    def _placeholder(self, block: nn.Module, index: int) -> Tensor:
        placeholder = torch.full((), torch.nan).as_subclass(_Placeholder)
        placeholder.source = _OutputOf(block, index)
        self._placeholders.append(placeholder)
        return placeholder

    def _recorded(self, leaf: Any) -> Any:
        if isinstance(leaf, _Placeholder):
            return leaf.source
        if not isinstance(leaf, Tensor):
            # An object with state, such as a key-value cache, would be changed by every call, and
            # copying it may take time for each block. Most blocks compute the same without it.
            has_state = hasattr(leaf, "__dict__") and not callable(leaf)
            return None if has_state else leaf
        if (key := (id(leaf), version_of(leaf))) not in self._tensors:
            self._tensors[key] = leaf, Stored.of(leaf)
            self._nbytes += leaf.nbytes
        return self._tensors[key][1]


def fetch_arguments(recorded: Any, outputs: Mapping[nn.Module, Any]) -> Any:
    """Return a recorded (args, kwargs) with new tensors, given the blocks' stored `outputs`."""
    fetch = cache(Stored.fetch)  # so that a tensor passed twice is still one tensor

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, _OutputOf):
            leaf = tree_leaves(outputs[leaf.block])[leaf.index]
        return fetch(leaf) if isinstance(leaf, Stored) else leaf

    return tree_map(resolve, recorded)
