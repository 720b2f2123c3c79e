"""Runs a model again and again, with the blocks that are done answering from a cache.

The model's own forward still runs each time, so masks, positions and key-value caches reach a block
just as they always do, whatever the architecture.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


class Stop(BaseException):
    """Ends a run that has shown all that was wanted. No model's `except Exception` catches it."""


@dataclass(frozen=True)
class _Stored:
    """A tensor kept on the CPU; or, once released, only its shape."""

    values: Tensor
    device: torch.device
    is_released: bool = False

    def fetch(self) -> Tensor:
        if not self.is_released:
            return self.values.to(self.device, copy=True)
        # It takes no memory, and spoils whatever is computed from it.
        nan = torch.full((), torch.nan, dtype=self.values.dtype, device=self.device)
        return nan.expand(self.values.shape)

    def released(self) -> "_Stored":
        if not self.values.is_floating_point():
            return self
        return _Stored(self.values.to("meta"), self.device, is_released=True)


def _store(tensor: Tensor) -> _Stored:
    return _Stored(tensor.to("cpu", copy=True), tensor.device)


class Replay:
    """The cached block outputs of one model on each of its batches.

    `successors` maps a block to the one whose output makes its own unnecessary.
    """

    def __init__(
        self, call: Callable[[int], Any], successors: Mapping[nn.Module, nn.Module]
    ) -> None:
        self._call = call
        self._predecessors = {later: earlier for earlier, later in successors.items()}
        self._outputs: dict[tuple[int, nn.Module], Any] = {}

    def has(self, batch: int, block: nn.Module | None) -> bool:
        return (batch, block) in self._outputs

    def run(self, batch: int, done: Collection[nn.Module], until: nn.Module | None = None) -> None:
        """Until a hook raises `Stop`, or the block `until` returns. `done` will change no more."""
        last, replay = [] if until is None else [until], partial(self._replay, batch)
        with _wrapped(done, replay), _wrapped(last, _stop_after), suppress(Stop):
            self._call(batch)

    def _replay(self, batch: int, block: nn.Module, compute: Callable[[], Any]) -> Any:
        if self.has(batch, block):
            return tree_map_only(_Stored, _Stored.fetch, self._outputs[batch, block])
        output = compute()
        self._outputs[batch, block] = tree_map_only(Tensor, _store, output)
        if (earlier := self._predecessors.get(block)) is not None and self.has(batch, earlier):
            stored = self._outputs[batch, earlier]
            self._outputs[batch, earlier] = tree_map_only(_Stored, _Stored.released, stored)
        return output


def _stop_after(block: nn.Module, compute: Callable[[], Any]) -> None:
    compute()
    raise Stop


@contextmanager
def _wrapped(
    blocks: Collection[nn.Module], wrapper: Callable[[nn.Module, Callable[[], Any]], Any]
) -> Iterator[None]:
    def forward(block: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(block, partial(inner, *args, **kwargs))

    own = {block: vars(block).get("forward") for block in blocks}
    try:
        for block in blocks:
            vars(block)["forward"] = partial(forward, block, block.forward)
        yield
    finally:
        for block, previous in own.items():
            vars(block).pop("forward", None)
            if previous is not None:
                vars(block)["forward"] = previous
