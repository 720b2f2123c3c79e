"""Collects a stage's inputs from the compressed model, and its targets from the original one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..nn import SparseLayer
from .backup import Backup
from .batch_runner import BatchRunner
from .block_cache import BlockCache
from .block_calls import Stop
from .jobs import Job
from .residuals import ResidualWatch
from .stages import CallOrder, Stage
from .tokens import input_rows, only_input, output_rows

# For a job and a batch, each call's output rows, plus the residual that they are added to.
Targets = dict[tuple[Job, int], list[Tensor]]


@dataclass
class Call:
    """One call to a layer, with a row for each token."""

    inputs: Tensor
    is_routed: bool  # then the original model may have sent other tokens to this layer
    residual: Tensor | float = 0.0


def collect_calls(
    runner: BatchRunner, cache: BlockCache, stage: Stage, batch: int, with_residuals: bool
) -> list[Call]:
    """Return the calls to the layers of the stage's first job, whose inputs the others share."""
    calls: list[Call] = []
    run, residuals = cache.prepare(batch, stage.finished, stage.block), ResidualWatch()

    def before(layer: nn.Module, args: Any, kwargs: Any) -> None:
        input = only_input(args, kwargs)
        rows = input_rows(runner.names[layer], layer, input, runner.paddings[batch]).clone()
        calls.append(Call(rows, runner.is_routed(batch, input)))
        _stop_if(stage.runs_once and not with_residuals)

    def after(layer: nn.Module, args: Any, output: Tensor) -> None:
        residuals.watch(output, partial(on_sum, layer, calls[-1]))

    def on_sum(layer: nn.Module, call: Call, residual: Tensor) -> None:
        call.residual = _output_rows(runner, batch, layer, residual).clone()
        _stop_if(stage.runs_once)

    with ExitStack() as hooks:
        for layer in stage.jobs[0].products:
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            if with_residuals:
                hooks.enter_context(layer.register_forward_hook(after))
                hooks.enter_context(residuals)
        run()
    return calls


class OriginalModel:
    """Runs the model as it was before calibration. With `unquantized`, no weight is quantized."""

    def __init__(
        self, runner: BatchRunner, order: CallOrder, backup: Backup, unquantized: bool
    ) -> None:
        self._runner, self._order = runner, order
        self._backup, self._unquantized = backup, unquantized
        jobs = [job for stage in order.stages for job in stage.jobs]
        # The job that changes each layer's weight, and each mask.
        self._jobs: dict[nn.Module | None, Job] = {
            part: job for job in jobs for part in (*job.layers, *job.owner.prunings())
        }

    def targets(self, cache: BlockCache, stages: Sequence[Stage]) -> Targets:
        """Return the targets for all stages of one block, or for one stage outside the blocks."""
        targets: Targets = {}
        wanted = [(job, stage) for stage in stages for job in stage.jobs if job.needs_targets]
        if not wanted:
            return targets
        finished, block = stages[0].finished, stages[0].block
        with self._restored(cache, cache.blocks_to_run(finished, block)):
            for batch in range(len(self._runner)):
                run = cache.prepare(batch, finished, block, cache_block=True)
                with ExitStack() as hooks, ResidualWatch() as residuals:
                    for job, stage in wanted:
                        stops = block is None and stage.runs_once and job is wanted[-1][0]
                        calls = targets.setdefault((job, batch), [])
                        watch = residuals if stage.is_summed else None
                        hook = partial(self._record, batch, calls, watch, stops)
                        hooks.enter_context(job.owner.register_forward_hook(hook))
                    run()
        return targets

    def _record(
        self,
        batch: int,
        calls: list[Tensor],
        residuals: ResidualWatch | None,
        stops: bool,
        layer: nn.Module,
        _: Any,
        output: Tensor,
    ) -> None:
        rows = _output_rows(self._runner, batch, layer, output).to("cpu", copy=True)
        calls.append(rows)

        def add(residual: Tensor) -> None:
            rows.add_(_output_rows(self._runner, batch, layer, residual).cpu())
            _stop_if(stops)

        if residuals is not None:
            residuals.watch(output, add)
        else:
            _stop_if(stops)

    @contextmanager
    def _restored(self, cache: BlockCache, blocks: list[nn.Module] | None) -> Iterator[None]:
        """Undo calibration for a while in these blocks, or in all, and outside the blocks."""
        modules = list(self._runner.names if blocks is None else self._order.modules_outside)
        modules += [module for block in blocks or () for module in block.modules()]
        layers = [module for module in modules if isinstance(module, SparseLayer)]
        parts = (part for m in layers for part in (m, m.output_pruning, m.input_pruning))
        homes = {job: self._order.block_of(job) for p in parts if (job := self._jobs.get(p))}
        # A cached block does not run. But if it is a single layer, the next one reads its mask.
        jobs = [
            job for job, home in homes.items() if home is job.owner or not cache.has_cached(home)
        ]
        with self._backup.restored(jobs), ExitStack() as undo:
            for layer in layers if self._unquantized else ():
                if layer.quantization is not None and layer.quantization.enabled:
                    undo.callback(setattr, layer.quantization, "enabled", True)
                    layer.quantization.enabled = False
            yield


def _output_rows(runner: BatchRunner, batch: int, layer: nn.Module, output: Tensor) -> Tensor:
    return output_rows(runner.names[layer], layer, output, runner.paddings[batch])


def _stop_if(condition: bool) -> None:
    if condition:
        raise Stop
