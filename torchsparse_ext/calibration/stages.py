"""Finds, from the first batch, the order to calibrate in and how blocks can be cached."""

import itertools
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from ..model.blocks import find_blocks
from ..model.modules import walk
from .batch_runner import BatchRunner
from .block_cache import BlockCache, CacheMode
from .block_calls import Blocks, OutputStructure, stop
from .jobs import Job
from .residuals import ResidualWatch
from .tokens import only_input


@dataclass
class Stage:
    """Weights whose layers read the same input, and so share their statistics."""

    jobs: list[Job]
    block: nn.Module | None  # the one that holds all of their layers, if there is one
    finished: int  # how many blocks have returned before the first of those layers is called
    runs_once: bool  # so a run can stop as soon as the input has been seen
    is_summed: bool  # the output goes straight into a residual sum


class CallOrder:
    """The stages and the blocks, in the order in which the first batch reaches them."""

    def __init__(self, runner: BatchRunner, jobs: Sequence[Job]) -> None:
        self._runner, modules = runner, dict(walk(runner.model))
        names = find_blocks(runner.model, whole_sequentials=True)
        self._stacks = {modules[name]: name.rpartition(".")[0] for name in names}
        residuals, layers = ResidualWatch(), [layer for job in jobs for layer in job.products]
        self._trace = trace = _Trace(layers, self._stacks, residuals)
        with trace.hooks, residuals:
            runner(0)
        # These layers cannot be run as blocks of their own: their stages need more than that.
        sharing = [pair for pair in trace.first_readers.items() if pair[0] is not pair[1]]
        excluded = trace.summed.union(*sharing)
        self.blocks = Blocks(
            {
                b: outputs[0]
                for b, outputs in trace.outputs.items()
                if len(outputs) == 1 and b not in excluded
            }
        )
        self._homes = {module: block for block in self.blocks.order for module in block.modules()}
        self.modules_outside = [module for module in runner.names if module not in self._homes]
        self.stages = self._find_stages(jobs)
        # The consecutive stages of one block, or a single stage outside the blocks.
        groups = itertools.groupby(self.stages, lambda s: id(s if s.block is None else s.block))
        self.groups = [list(group) for _, group in groups]

    def block_of(self, job: Job) -> nn.Module | None:
        blocks = {self._homes.get(layer) for layer in job.layers}
        return blocks.pop() if len(blocks) == 1 else None

    def cache_modes(self) -> Iterator[CacheMode | None]:
        """Yield the modes that reproduce the first batch, fastest first, and lastly None.

        Most models need only the latest output of each stack. Skip connections need them all.
        """
        pairs = itertools.pairwise(self.blocks.order)
        previous = {b: a for a, b in pairs if self._stacks[a] == self._stacks[b]}
        for calls_directly in (True, False) if self.blocks.order else ():
            modes = (CacheMode(calls_directly, replaces) for replaces in (previous, {}))
            yield from itertools.islice(filter(self._reproduces_inputs, modes), 1)
        yield None

    def _find_stages(self, jobs: Sequence[Job]) -> list[Stage]:
        trace, ends = self._trace, [self._trace.ends[block] for block in self.blocks.order]

        def start(job: Job) -> float:
            """A layer that the first batch misses, such as an expert, comes last in its block."""
            if not job.products:
                return -1
            otherwise = trace.ends.get(self.block_of(job), math.inf) - 0.5
            return min(trace.starts.get(layer, otherwise) for layer in job.products)

        stages: dict[Any, Stage] = {}
        for job in sorted(jobs, key=start):
            first = (job.products or job.layers)[0]
            block = self.block_of(job) if job.products else None
            runs_once = sum(trace.calls[layer] for layer in job.products) == trace.calls[first] == 1
            is_summed = first in trace.summed
            can_share = runs_once and not is_summed and not first.kind.spatial_dims
            key = (trace.first_readers[first], block) if can_share else job
            stage = Stage([], block, bisect_left(ends, start(job)), runs_once, is_summed)
            stages.setdefault(key, stage).jobs.append(job)
        return list(stages.values())

    def _reproduces_inputs(self, mode: CacheMode) -> bool:
        """Return whether, with this cache, the stages get the inputs that the model gave them."""
        cache = BlockCache(self._runner, self.blocks, mode)
        for stages in self.groups:
            first, layers = stages[0], [m for stage in stages for m in stage.jobs[0].products]
            if not layers:
                continue
            try:
                run, trace = cache.prepare(0, first.finished, first.block), _Trace(layers)
                with trace.hooks:
                    if first.block is None and first.runs_once:
                        trace.hooks.enter_context(layers[0].register_forward_hook(stop))
                    run()
            except Exception:  # such as a block that needs what a skipped one would have left
                return False
            if any(trace.sums.get(layer) != self._trace.sums.get(layer) for layer in layers):
                return False
        return not cache.has_failed


class _Trace:
    """What hooks see of some layers and blocks, until `hooks` is closed."""

    def __init__(
        self,
        layers: Iterable[nn.Module],
        blocks: Iterable[nn.Module] = (),
        residuals: ResidualWatch | None = None,
    ) -> None:
        self.calls: Counter[nn.Module] = Counter()  # of each layer
        self.starts: dict[nn.Module, int] = {}  # the time of each layer's first call
        self.ends: dict[Any, int] = {}  # the time of each block's last return
        self.outputs: dict[nn.Module, list[OutputStructure]] = {}  # of each block's calls
        self.sums: dict[nn.Module, set[str]] = {}  # checksums of each layer's inputs
        self.first_readers: dict[nn.Module, nn.Module] = {}  # of each layer's input
        self.summed: set[nn.Module] = set()
        self.hooks, self._residuals, self._clock = ExitStack(), residuals, itertools.count()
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
        self.starts.setdefault(layer, next(self._clock))
        self.sums.setdefault(layer, set()).add(total)
        self.calls[layer] += 1
        if self._residuals is not None:
            self._residuals.watch(output, lambda _: self.summed.add(layer))

    def _on_block(self, block: nn.Module, args: Any, output: Any) -> None:
        self.ends[block] = next(self._clock)
        leaves, spec = tree_flatten(output)
        self.outputs.setdefault(block, []).append(([x is not None for x in leaves], spec))
