"""Finds, from the first batch, the order to calibrate in and how blocks can be cached."""

import itertools
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from ..model.batches import only_input
from ..model.blocks import find_blocks
from ..model.modules import walk
from ..nn import SparseLayer
from .batch import Batch
from .block_cache import BlockCache, CacheMode, WrongCache
from .block_calls import BlockInterceptor, OutputStructure, stop
from .jobs import Job
from .residuals import ResidualWatch


@dataclass(eq=False)
class Stage:
    """Weights whose layers read the same input, rounded alike, and so share their statistics."""

    jobs: list[Job]
    block: nn.Module | None  # the one that holds all of their layers, if there is one
    finished: int  # how many blocks have returned before the first of those layers is called
    runs_once: bool  # so a run can stop as soon as the input has been seen
    is_summed: bool  # the output goes straight into a residual sum


class CallOrder:
    """The stages and the blocks, in the order in which the first batch reaches them."""

    def __init__(self, batch: Batch, jobs: Sequence[Job]) -> None:
        self._batch, self.jobs, modules = batch, jobs, dict(walk(batch.model))
        names = find_blocks(batch.model, whole_sequentials=True)
        self._stacks = {modules[name]: name.rpartition(".")[0] for name in names}
        layers = [layer for job in jobs for layer in job.products]
        self._trace = trace = _Trace(batch.run, layers, self._stacks)
        # These layers cannot be run as blocks of their own: their stages need more than that.
        sharing = [pair for pair in trace.first_readers.items() if pair[0] is not pair[1]]
        excluded = trace.summed.union(*sharing)
        called_once = {b: outputs[0] for b, outputs in trace.outputs.items() if len(outputs) == 1}
        self.blocks = BlockInterceptor(
            {b: output for b, output in called_once.items() if b not in excluded}
        )
        self._homes = {module: block for block in self.blocks.order for module in block.modules()}
        self.modules_outside = [module for module in modules.values() if module not in self._homes]
        self.stages = self._find_stages(jobs)
        # The consecutive stages of one block, or a single stage outside the blocks, by the first.
        runs = itertools.groupby(self.stages, lambda s: s if s.block is None else s.block)
        self.groups = {group[0]: group for group in (list(run) for _, run in runs)}

    def block_of(self, job: Job) -> nn.Module | None:
        blocks = {self._homes.get(layer) for layer in job.layers}
        return blocks.pop() if len(blocks) == 1 else None

    def cache_modes(self) -> Iterator[CacheMode | None]:
        """Yield the modes that reproduce the first batch, fastest first, and then None for ever.

        Most models need only the latest output of each stack. Skip connections need them all.
        """
        pairs = itertools.pairwise(self.blocks.order)
        previous = {b: a for a, b in pairs if self._stacks[a] == self._stacks[b]}
        for calls_directly in (True, False) if self.blocks.order else ():
            modes = (CacheMode(calls_directly, replaces) for replaces in (previous, {}))
            yield from itertools.islice(filter(self._reproduces_inputs, modes), 1)
        yield from itertools.repeat(None)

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
            first = job.measured_layer
            block = self.block_of(job) if job.products else None
            calls = [len(trace.sums[layer]) for layer in job.products]
            runs_once = sum(calls) == len(trace.sums[first]) == 1
            is_summed = first in trace.summed
            can_share = runs_once and not is_summed and not first.kind.spatial_dims
            can_share &= not first.kind.is_stack
            place = block, first.weight.device
            key = (trace.first_readers[first], place, _input_rounding(first)) if can_share else job
            stage = Stage([], block, bisect_left(ends, start(job)), runs_once, is_summed)
            stages.setdefault(key, stage).jobs.append(job)
        return list(stages.values())

    def _reproduces_inputs(self, mode: CacheMode) -> bool:
        """Return whether, with this cache, the stages get the inputs that the model gave them."""
        cache = BlockCache(self._batch, self.blocks, mode)
        for first, stages in self.groups.items():
            layers = [layer for stage in stages for layer in stage.jobs[0].products]
            if not layers:
                continue
            last = layers[0] if first.block is None and first.runs_once else None
            try:
                trace = _Trace(cache.prepare(first.finished, first.block), layers, until=last)
            except (Exception, WrongCache):  # a block may need what a skipped one would have left
                return False
            if any(set(trace.sums[layer]) != set(self._trace.sums[layer]) for layer in layers):
                return False
        return True


def _input_rounding(layer: SparseLayer) -> str | None:
    """Return text that is equal for layers which now round an input in the same way."""
    grid = layer.activation_quantizer and layer.activation_quantizer.frozen()
    return None if grid is None else repr((grid.bits, grid.grid, grid.range))


class _Trace:
    """What hooks see of some layers and blocks during `run`, which stops after `until`."""

    def __init__(
        self,
        run: Callable[[], Any],
        layers: Iterable[nn.Module],
        blocks: Iterable[nn.Module] = (),
        until: nn.Module | None = None,
    ) -> None:
        self.starts: dict[nn.Module, int] = {}  # the time of each layer's first call
        self.ends: dict[Any, int] = {}  # the time of each block's last return
        self.outputs: dict[nn.Module, list[OutputStructure]] = {}  # of each block's calls
        self.sums: dict[nn.Module, list[str]] = defaultdict(list)  # checksums of a layer's inputs
        self.first_readers: dict[nn.Module, nn.Module] = {}  # of each layer's input
        self.summed: set[nn.Module] = set()
        self._residuals, self._clock = ResidualWatch(), itertools.count()
        self._last: tuple[Tensor, str, nn.Module] | None = None
        with ExitStack() as hooks, self._residuals:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(self._on_layer, with_kwargs=True))
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(self._on_block))
            if until is not None:
                hooks.enter_context(until.register_forward_hook(stop))
            run()
        del self._residuals  # it may hold outputs, and a reference cycle would keep them

    def _on_layer(self, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        input = only_input(args, kwargs)
        total = float(input.float().abs().sum()).hex()
        if self._last is None or self._last[0] is not input or self._last[1] != total:
            self._last = input, total, layer
        self.first_readers[layer] = self._last[2]
        self.starts.setdefault(layer, next(self._clock))
        self.sums[layer].append(total)
        self._residuals.watch(output, lambda _: self.summed.add(layer))

    def _on_block(self, block: nn.Module, args: Any, output: Any) -> None:
        self.ends[block] = next(self._clock)
        leaves, spec = tree_flatten(output)
        self.outputs.setdefault(block, []).append(([x is not None for x in leaves], spec))
