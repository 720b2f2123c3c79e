"""Finds, from the first batch, the order to calibrate in and what can be cached on the way."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..model.blocks import find_blocks
from ..model.modules import walk
from .feed import Feed
from .jobs import Job
from .replay import Replay
from .residuals import ResidualWatch
from .tokens import only_input


@dataclass
class Stage:
    """Weights whose layers read the same input, and so share their statistics."""

    jobs: list[Job]
    block: nn.Module | None  # the one that holds all of their layers, if it runs just once
    done: list[nn.Module]  # the blocks that have returned before the first of them is called
    runs_once: bool  # so a run can stop as soon as the input has been seen
    is_summed: bool  # the output goes straight into a residual sum


class Route:
    """The stages in the order of the calls, and how to replay the blocks between them."""

    def __init__(self, feed: Feed, jobs: Sequence[Job]) -> None:
        self._feed, modules = feed, dict(walk(feed.model))
        self._layers = [layer for job in jobs for layer in job.products]
        self._stacks = {modules[n]: n.rpartition(".")[0] for n in find_blocks(feed.model)}
        residuals = ResidualWatch()
        trace = _Trace(self._layers, list(self._stacks), residuals)
        with trace.hooks, residuals:
            feed(0)
        self._blocks = [block for block in trace.ends if trace.calls[block] == 1]
        self._homes = {m: block for block in self._blocks for m in block.modules()}
        self._successors, self.can_replay = self._cheapest_replay(trace)
        self.stages = self._stages(jobs, trace)

    def new_replay(self) -> Replay:
        return Replay(self._feed, self._successors)

    def block_of(self, job: Job) -> nn.Module | None:
        blocks = {self._homes.get(layer) for layer in job.layers}
        return blocks.pop() if len(blocks) == 1 else None

    def _stages(self, jobs: Sequence[Job], trace: "_Trace") -> list[Stage]:
        def start(job: Job) -> float:
            """A layer that the first batch misses, as an expert, comes last in its block."""
            if not job.products:
                return -1
            otherwise = trace.ends.get(self.block_of(job), math.inf) - 0.5
            return min(trace.starts.get(layer, otherwise) for layer in job.products)

        stages: dict[Any, Stage] = {}
        for job in sorted(jobs, key=start):
            first, block = (job.products or job.layers)[0], self.block_of(job)
            runs_once = sum(trace.calls[layer] for layer in job.products) == trace.calls[first] == 1
            is_summed = first in trace.summed
            can_share = runs_once and not is_summed and not isinstance(first, nn.Conv2d)
            key = (trace.first_readers[first], block) if can_share else job
            done = [b for b in self._blocks if self.can_replay and trace.ends[b] < start(job)]
            stages.setdefault(key, Stage([], block, done, runs_once, is_summed)).jobs.append(job)
        return list(stages.values())

    def _cheapest_replay(self, trace: "_Trace") -> tuple[dict[nn.Module, nn.Module], bool]:
        """Most models need just the last output of each stack. Skip connections need them all."""
        pairs = itertools.pairwise(self._blocks)
        chained = {a: b for a, b in pairs if self._stacks[a] == self._stacks[b]}
        for successors in (chained, {}):
            if self._replays_truly(Replay(self._feed, successors), trace):
                return successors, True
        return {}, False

    def _replays_truly(self, replay: Replay, expected: "_Trace") -> bool:
        trace = _Trace(self._layers, [])
        try:
            with trace.hooks:
                for count, block in enumerate(self._blocks, start=1):
                    replay.run(0, self._blocks[:count], until=block)
                replay.run(0, self._blocks)
        except Exception:  # such as a block that needs what a skipped one would have left behind
            return False
        return trace.sums == expected.sums


class _Trace:
    """What hooks see of some layers and blocks, until `hooks` is closed."""

    def __init__(
        self,
        layers: Sequence[nn.Module],
        blocks: Sequence[nn.Module],
        residuals: ResidualWatch | None = None,
    ) -> None:
        self.calls: Counter[nn.Module] = Counter()
        self.starts: dict[nn.Module, int] = {}
        self.ends: dict[Any, int] = {}
        self.sums: dict[nn.Module, set[str]] = {}  # of each layer's inputs, to compare runs by
        self.first_readers: dict[nn.Module, nn.Module] = {}  # of each layer's input
        self.summed: set[nn.Module] = set()
        self.hooks, self._residuals = ExitStack(), residuals
        self._last: tuple[Tensor, str, nn.Module] | None = None
        for layer in layers:
            self.hooks.enter_context(layer.register_forward_hook(self._on_layer, with_kwargs=True))
        for block in blocks:
            self.hooks.enter_context(block.register_forward_hook(self._on_block))

    def _on_layer(self, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        input = only_input(args, kwargs)
        total = float(input.float().abs().sum()).hex()
        if self._last is None or self._last[0] is not input or self._last[1] != total:
            self._last = input, total, layer
        self.first_readers[layer] = self._last[2]
        self.starts.setdefault(layer, self.calls.total())
        self.sums.setdefault(layer, set()).add(total)
        self.calls[layer] += 1
        if self._residuals is not None:
            self._residuals.follow(output, lambda _: self.summed.add(layer))

    def _on_block(self, block: nn.Module, args: Any, output: Any) -> None:
        self.ends[block] = self.calls.total()
        self.calls[block] += 1
