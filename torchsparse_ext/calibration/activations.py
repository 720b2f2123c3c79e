"""Collects a stage's inputs from the compressed model, and its targets from the original one."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from ..model.batches import only_input
from ..model.rollback import restoring
from ..nn import SparseLayer
from ..utils.paging import paged
from .backup import Backup
from .batch import Batch, on_device_of
from .block_cache import BlockCache
from .block_calls import Stop
from .jobs import Job
from .residuals import ResidualWatch
from .stages import CallOrder, Stage


@dataclass
class Call:
    """One call to a layer. `rows` are its inputs or its outputs, with a row for each token."""

    layer: nn.Module
    rows: Tensor
    is_routed: bool  # then the original model may have sent other tokens to this layer
    counts: list[int]  # for a stack of experts, how many of the rows are each one's
    residual: Tensor | float = 0.0  # what the output is added to


def collect_inputs(cache: BlockCache, stage: Stage, with_residuals: bool = False) -> list[Call]:
    """Return the calls to the layers of the stage's first job, whose inputs the others share."""
    layers, run = stage.jobs[0].products, cache.prepare(stage.finished, stage.block)
    summed = layers if with_residuals and stage.is_summed else []
    return _record_calls(cache.batch, run, layers, summed, layers if stage.runs_once else [])


class OriginalModel:
    """Runs the model as it was before calibration. With `unquantized`, nothing is quantized."""

    def __init__(
        self, caches: Sequence[BlockCache], order: CallOrder, backup: Backup, unquantized: bool
    ) -> None:
        self._caches, self._order = caches, order
        self._backup, self._unquantized = backup, unquantized
        # For a layer and a batch, each call's output rows plus the residual that they are added to.
        self.targets: dict[tuple[nn.Module, Batch], list[Tensor]] = defaultdict(list)
        # The job that changes each layer's weight, and each mask.
        self._jobs: dict[nn.Module | None, Job] = {
            part: job for job in order.jobs for part in (*job.layers, *job.owner.prunings())
        }

    def collect_targets_(self, stages: Sequence[Stage]) -> None:
        """Add the targets for all stages of one block, or for one stage outside the blocks."""
        wanted = {job.owner: stage for stage in stages for job in stage.jobs if job.needs_targets}
        if not wanted:
            return
        first, layers = stages[0], list(wanted)
        summed = [layer for layer, stage in wanted.items() if stage.is_summed]
        last = layers[-1:] if first.block is None and first.runs_once else []
        with self._restored(first):
            for cache in self._caches:
                run = cache.prepare(first.finished, first.block, cache_block=True)
                for call in _record_calls(cache.batch, run, layers, summed, last, outputs=True):
                    rows = paged(call.rows.add_(call.residual))
                    self.targets[call.layer, cache.batch].append(rows)

    @contextmanager
    def _restored(self, stage: Stage) -> Iterator[None]:
        """Undo calibration for a while, in the modules that may run on the way to this stage."""
        blocks = max((c.blocks_to_run(stage.finished, stage.block) for c in self._caches), key=len)
        modules = [*self._order.modules_outside, *(m for block in blocks for m in block.modules())]
        layers = [module for module in modules if isinstance(module, SparseLayer)]
        parts = (part for m in layers for part in (m, m.output_pruning, m.input_pruning))
        homes = {job: self._order.block_of(job) for p in parts if (job := self._jobs.get(p))}
        cached = {home for home in homes.values() if all(home in c.outputs for c in self._caches)}
        # A cached block does not run. But if it is a single layer, the next one reads its mask.
        jobs = [job for job, home in homes.items() if home is job.owner or home not in cached]
        slots = (slot for m in layers for slot in (m.quantization, m.activation_quantizer))
        quantizers = [slot for slot in slots if self._unquantized and slot is not None]
        with self._backup.restored(jobs), restoring(quantizers, "enabled"):
            for quantizer in quantizers:
                quantizer.enabled = False
            yield


def _as_multiplied(layer: Any, input: Tensor) -> Tensor:
    """Return a layer's input as its weight meets it: rounded, if a rule says so."""
    if layer.activation_quantizer is None:
        return input
    return layer._effective_input(on_device_of(layer, input))


def _record_calls(
    batch: Batch,
    run: Callable[[], None],
    layers: Sequence[nn.Module],
    summed: Collection[nn.Module],
    last: Collection[nn.Module],
    outputs: bool = False,
) -> list[Call]:
    """Return the calls that `run` makes to `layers`, with their inputs or else their `outputs`.

    Those that are `summed` get their residuals too. The run ends once one of `last` is recorded.
    """
    calls: list[Call] = []
    residuals = ResidualWatch()

    def record(layer: nn.Module, args: Any, kwargs: Any, output: Tensor | None = None) -> None:
        input = only_input(args, kwargs)
        if output is None:
            rows = batch.input_rows(layer, _as_multiplied(layer, input)).clone()
        else:  # the outputs of all batches are held at once
            rows = batch.output_rows(layer, output).to("cpu", copy=True)
        counts = list(map(int, args[1])) if cast(SparseLayer, layer).kind.is_stack else []
        calls.append(Call(layer, rows, batch.is_routed(input), counts))
        if layer in last and layer not in summed:
            raise Stop

    def watch_sum(layer: nn.Module, args: Any, output: Tensor) -> None:
        residuals.watch(output, partial(on_sum, calls[-1]))

    def on_sum(call: Call, residual: Tensor) -> None:
        call.residual = batch.output_rows(call.layer, residual).to(call.rows.device, copy=True)
        if call.layer in last:
            raise Stop

    with ExitStack() as hooks, residuals if summed else nullcontext():
        for layer in layers:
            register = layer.register_forward_hook if outputs else layer.register_forward_pre_hook
            hooks.enter_context(register(record, with_kwargs=True))
        for layer in summed:
            hooks.enter_context(layer.register_forward_hook(watch_sum))
        run()
    return calls
