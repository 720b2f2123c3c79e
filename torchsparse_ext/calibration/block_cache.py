"""Runs one block of a model on a batch, without computing the finished blocks before it again.

There are two ways to reach a block, and neither knows the architecture:

- Run the model's own `forward`, with each finished block returning its cached output. This works
  for nearly any model, but every run passes all earlier blocks, so the total is quadratic.
- Call the block directly, with arguments recorded from one such run. This is linear. It is wrong if
  a block depends on more than its arguments, so `verify` must confirm the result.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .batch import Batch
from .block_calls import BlockInterceptor, Handler, Recorder, Stored, fetch_arguments, stop


class CacheMode(NamedTuple):
    calls_directly: bool
    # For a block, the earlier one whose output is dropped as soon as its own is cached.
    replaces: Mapping[nn.Module, nn.Module]


class WrongCache(BaseException):
    """The cache's mode does not suit a batch. No model's `except Exception` catches this."""


class BlockCache:
    """The outputs of the finished blocks on one batch. With no `mode`, nothing is cached."""

    def __init__(self, batch: Batch, blocks: BlockInterceptor, mode: CacheMode | None) -> None:
        self.batch, self._blocks, self.mode = batch, blocks, mode
        self.outputs: dict[nn.Module, Any] = {}
        self._arguments: dict[nn.Module, Any] = {}
        self._next = 0  # the position of the first block not yet finished directly

    def prepare(
        self, finished: int, block: nn.Module | None, cache_block: bool = False
    ) -> Callable[[], None]:
        """Return a function that runs `block`, or else the model, on the batch.

        The first `finished` blocks will change no more, and nor will `block` if `cache_block`.
        Register hooks after this call, since it may run earlier blocks and record later ones.
        """
        is_next = self._blocks.positions.get(block) == finished
        count = finished + (is_next and cache_block)
        if self.mode and self.mode.calls_directly:
            for earlier in self._blocks.order[self._next : finished]:
                self._record_arguments(earlier)
                self._call_directly(earlier, finished)
            if is_next and block is not None and block not in self.outputs:
                self._record_arguments(block)
                return partial(self._call_directly, block, count)
            # A layer outside the blocks is about to change, and it may feed their arguments.
            self._arguments.clear()
        return partial(self._run_model, partial(self._cached_forward, count), block)

    def blocks_to_run(self, finished: int, block: nn.Module | None) -> list[nn.Module]:
        """Return the blocks that may run to reach `block`, once the first `finished` are done."""
        is_direct = block in self._arguments and self._blocks.positions[block] == finished
        return self._blocks.order[self._next : finished + 1] if is_direct else self._blocks.order

    def verify(self, finished: int) -> None:
        """Raise WrongCache unless the model's first `finished` blocks compute what is cached."""

        def compare(block: nn.Module, forward: Callable[[], Any], _: Any) -> Any:
            output = forward()
            if block in self.outputs:
                _check_equal(self.outputs[block], output)
            return output

        if self.mode and finished:
            self.prepare(finished, None)
            self._run_model(compare, self._blocks.order[finished - 1])

    def _run_model(self, handler: Handler, until: nn.Module | None = None) -> None:
        latest = -1

        def check_order(block: nn.Module, *call: Any) -> Any:
            nonlocal latest
            output = handler(block, *call)
            if self.mode and self._blocks.positions[block] <= latest:
                raise WrongCache  # unlike the first batch, it repeats or reorders blocks
            latest = self._blocks.positions[block]
            return output

        with nullcontext() if until is None else until.register_forward_hook(stop):
            self._blocks.run(self.batch.run, check_order)

    def _cached_forward(
        self, finished: int, block: nn.Module, forward: Callable[[], Any], _: Any
    ) -> Any:
        """A handler that computes each of the first `finished` blocks only once."""
        if self.mode is None or self._blocks.positions[block] >= finished:
            return forward()
        if block in self.outputs:
            return tree_map_only(Stored, Stored.fetch, self.outputs[block])
        output = forward()
        self.outputs[block] = tree_map_only(Tensor, Stored.of, output)
        self._arguments.pop(block, None)
        if (earlier := self.mode.replaces.get(block)) is not None and earlier in self.outputs:
            self.outputs[earlier] = tree_map_only(Stored, Stored.dropped, self.outputs[earlier])
        return output

    def _call_directly(self, block: nn.Module, finished: int) -> None:
        """Call the block with its recorded arguments. It has none if it is cached or skipped."""
        self._next = min(self._blocks.positions[block] + 1, finished)
        if block in self._arguments:
            try:
                args, kwargs = fetch_arguments(self._arguments[block], self.outputs)
                handler = partial(self._cached_forward, finished)
                self._blocks.run(partial(block, *args, **kwargs), handler)
            except Exception:  # if the direct call is not to blame, the model will raise it again
                raise WrongCache from None

    def _record_arguments(self, first: nn.Module) -> None:
        """Unless they are known, record the arguments of `first` and the blocks chained to it."""
        if first in self._arguments or first in self.outputs:
            return
        handler = partial(self._cached_forward, self._blocks.positions[first])
        recorder = Recorder(self._blocks, first, handler)
        try:
            self._run_model(recorder)
        except Exception:
            if not recorder.arguments:  # after that, a placeholder is the likely cause
                raise
        finally:
            recorder.close()
        self._arguments = recorder.arguments


def _check_equal(cached: Any, output: Any) -> None:
    """Raise WrongCache unless the tensors of a cached output, if not dropped, equal `output`'s."""
    try:
        for stored, tensor in zip(tree_leaves(cached), tree_leaves(output), strict=True):
            if isinstance(stored, Stored) and not stored.values.is_meta:
                torch.testing.assert_close(tensor, stored.fetch(), rtol=0, atol=0, equal_nan=True)
    except Exception:
        raise WrongCache from None
