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

from .batch_runner import BatchRunner
from .block_calls import Blocks, Handler, Recorder, Stop, Stored, fetch_arguments, stop


class CacheMode(NamedTuple):
    calls_directly: bool
    # For a block, the earlier one whose output is dropped as soon as its own is cached.
    replaces: Mapping[nn.Module, nn.Module]


class BlockCache:
    """The outputs of the finished blocks on each batch. With no `mode`, nothing is cached.

    `has_failed` says that the cache does not suit some batch. No run does anything after that.
    """

    def __init__(self, runner: BatchRunner, blocks: Blocks, mode: CacheMode | None) -> None:
        self._runner, self._blocks, self.mode = runner, blocks, mode
        self._outputs: list[dict[nn.Module, Any]] = [{} for _ in range(len(runner))]
        self._arguments: list[dict[nn.Module, Any]] = [{} for _ in range(len(runner))]
        self._next = [0] * len(runner)  # the position of the first block not yet finished directly
        self.has_failed = False

    def prepare(
        self, batch: int, finished: int, block: nn.Module | None, cache_block: bool = False
    ) -> Callable[[], None]:
        """Return a function that runs `block`, or else the model, on a batch.

        The first `finished` blocks will change no more, and nor will `block` if `cache_block`.
        Register hooks after this call, since it may run earlier blocks and record later ones.
        """
        is_next = self._blocks.positions.get(block) == finished
        count = finished + (is_next and cache_block)
        if self.mode and self.mode.calls_directly:
            for earlier in self._blocks.order[self._next[batch] : finished]:
                self._direct_call(batch, earlier, finished)()
            if is_next and block is not None and block not in self._outputs[batch]:
                return self._direct_call(batch, block, count)
            # A layer outside the blocks is about to change, and it may feed their arguments.
            self._arguments[batch].clear()
        return partial(self._run_model, batch, partial(self._cached_forward, batch, count), block)

    def has_cached(self, block: nn.Module | None) -> bool:
        return all(block in outputs for outputs in self._outputs)

    def blocks_to_run(self, finished: int, block: nn.Module | None) -> list[nn.Module] | None:
        """Return the blocks that `prepare` and its function will call, or None if not known."""
        is_recorded = all(block in arguments for arguments in self._arguments)
        if is_recorded and self._blocks.positions[block] == finished:
            return self._blocks.order[min(self._next) : finished + 1]
        return None

    def verify(self, finished: int) -> None:
        """Set `has_failed` unless, on every batch, the model computes exactly what is cached."""

        def compare(batch: int, block: nn.Module, forward: Callable[[], Any], _: Any) -> Any:
            output = forward()
            if block in self._outputs[batch] and not _agree(self._outputs[batch][block], output):
                self.has_failed = True
            return output

        for batch in range(len(self._runner)) if self.mode and finished else ():
            self.prepare(batch, finished, None)
            self._run_model(batch, partial(compare, batch), self._blocks.order[finished - 1])

    def _run_model(self, batch: int, handler: Handler, until: nn.Module | None = None) -> None:
        latest = -1

        def check_order(block: nn.Module, *call: Any) -> Any:
            nonlocal latest
            output = handler(block, *call)
            if self.mode and self._blocks.positions[block] <= latest:
                self.has_failed = True  # unlike the first batch, it repeats or reorders blocks
                raise Stop
            latest = self._blocks.positions[block]
            return output

        if not self.has_failed:
            with nullcontext() if until is None else until.register_forward_hook(stop):
                self._blocks.run(partial(self._runner, batch), check_order)

    def _cached_forward(
        self, batch: int, finished: int, block: nn.Module, forward: Callable[[], Any], _: Any
    ) -> Any:
        """A handler that computes each of the first `finished` blocks only once."""
        outputs = self._outputs[batch]
        if self.mode is None or self._blocks.positions[block] >= finished:
            return forward()
        if block in outputs:
            return tree_map_only(Stored, Stored.fetch, outputs[block])
        output = forward()
        outputs[block] = tree_map_only(Tensor, Stored.of, output)
        self._arguments[batch].pop(block, None)
        if (earlier := self.mode.replaces.get(block)) is not None and earlier in outputs:
            outputs[earlier] = tree_map_only(Stored, Stored.dropped, outputs[earlier])
        return output

    def _direct_call(self, batch: int, block: nn.Module, finished: int) -> Callable[[], None]:
        """Return a function that calls the block, unless it is cached or the batch skips it."""
        self._next[batch] = min(self._blocks.positions[block] + 1, finished)
        if block not in self._arguments[batch] and block not in self._outputs[batch]:
            self._record_from(batch, block)
        arguments, outputs = self._arguments[batch], self._outputs[batch]

        def run() -> None:
            try:
                if block in arguments and not self.has_failed:
                    args, kwargs = fetch_arguments(arguments[block], outputs)
                    handler = partial(self._cached_forward, batch, finished)
                    self._blocks.run(partial(block, *args, **kwargs), handler)
            except Exception:  # if the direct call is not to blame, the model will raise it again
                self.has_failed = True

        return run

    def _record_from(self, batch: int, first: nn.Module) -> None:
        """Run the model, and record the arguments of `first` and of the blocks chained to it."""
        handler = partial(self._cached_forward, batch, self._blocks.positions[first])
        recorder = Recorder(self._blocks, first, handler)
        try:
            self._run_model(batch, recorder)
        except Exception:
            if not recorder.arguments:  # after that, a placeholder is the likely cause
                raise
        finally:
            recorder.close()
        self._arguments[batch] = recorder.arguments


def _agree(cached: Any, output: Any) -> bool:
    """Return whether the tensors of a cached output, unless dropped, equal those of `output`."""
    try:
        for stored, tensor in zip(tree_leaves(cached), tree_leaves(output), strict=True):
            if isinstance(stored, Stored) and not stored.values.is_meta:
                torch.testing.assert_close(tensor, stored.fetch(), rtol=0, atol=0, equal_nan=True)
    except Exception:
        return False
    return True
