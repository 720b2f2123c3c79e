"""Two streams of cached activations: the model as it was, and as it is becoming."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..quantization import WeightQuantizer
from .backup import Backup
from .feed import Feed
from .jobs import Job
from .replay import Stop
from .residuals import ResidualWatch
from .stages import Route, Stage
from .tokens import input_rows, only_input, output_rows

# For a job and a batch, each call's output rows, plus the residual that they are added to.
Targets = dict[tuple[Job, int], list[Tensor]]


@dataclass
class Call:
    """One call to a layer, with a row for each token."""

    inputs: Tensor
    is_selection: bool  # then the other stream may have brought other tokens
    residual: Tensor | float = 0.0


class OriginalStream:
    """With `unrounded`, it leaves out the rounding of weights too."""

    def __init__(self, feed: Feed, route: Route, backup: Backup, unrounded: bool) -> None:
        self._feed, self._route, self._backup, self._unrounded = feed, route, backup, unrounded
        self._replay = route.new_replay()

    def targets(self, stages: Sequence[Stage]) -> Targets:
        """For all of one block's stages, or for one stage outside the blocks."""
        targets: Targets = {}
        wanted = [(job, stage) for stage in stages for job in stage.jobs if job.needs_targets]
        if not wanted:
            return targets
        block, done = stages[0].block, stages[0].done
        if block is not None and self._route.can_replay:
            done = [*done, block]
        with self._as_it_was():
            for batch in range(len(self._feed)):
                with ExitStack() as hooks, ResidualWatch() as watch:
                    for job, stage in wanted:
                        stops = block is None and stage.runs_once and job is wanted[-1][0]
                        calls = targets.setdefault((job, batch), [])
                        hook = partial(
                            self._record, calls, watch if stage.is_summed else None, stops
                        )
                        hooks.enter_context(job.owner.register_forward_hook(hook))
                    self._replay.run(batch, done, until=block)
        return targets

    def _record(
        self,
        calls: list[Tensor],
        watch: ResidualWatch | None,
        stops: bool,
        layer: nn.Module,
        _: Any,
        output: Tensor,
    ) -> None:
        rows = _output_rows(self._feed, layer, output).to("cpu", copy=True)
        calls.append(rows)

        def add(residual: Tensor) -> None:
            rows.add_(_output_rows(self._feed, layer, residual).cpu())
            _stop_if(stops)

        if watch is not None:
            watch.follow(output, add)
        else:
            _stop_if(stops)

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        """Weights whose block is cached do not run, and can stay as they are."""
        batches = range(len(self._feed))
        running = [
            job
            for stage in self._route.stages
            if not all(self._replay.has(batch, stage.block) for batch in batches)
            for job in stage.jobs
        ]
        with self._backup.restored(running), ExitStack() as undo:
            for module in self._feed.model.modules() if self._unrounded else ():
                if isinstance(module, WeightQuantizer) and module.enabled:
                    undo.callback(setattr, module, "enabled", True)
                    module.enabled = False
            yield


class LiveStream:
    def __init__(self, feed: Feed, route: Route) -> None:
        self._feed, self._replay = feed, route.new_replay()

    def calls(self, stage: Stage, batch: int, with_residuals: bool) -> list[Call]:
        """Those to the layers of the stage's first job, whose inputs the others share."""
        calls: list[Call] = []
        feed, watch = self._feed, ResidualWatch()

        def before(layer: nn.Module, args: Any, kwargs: Any) -> None:
            input = only_input(args, kwargs)
            rows = input_rows(feed.names[layer], layer, input, feed.padding).clone()
            calls.append(Call(rows, feed.is_selection(input)))
            _stop_if(stage.runs_once and not with_residuals)

        def after(layer: nn.Module, args: Any, output: Tensor) -> None:
            watch.follow(output, partial(on_sum, layer, calls[-1]))

        def on_sum(layer: nn.Module, call: Call, residual: Tensor) -> None:
            call.residual = _output_rows(feed, layer, residual).clone()
            _stop_if(stage.runs_once)

        with ExitStack() as hooks:
            for layer in stage.jobs[0].products:
                hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
                if with_residuals:
                    hooks.enter_context(layer.register_forward_hook(after))
                    hooks.enter_context(watch)
            self._replay.run(batch, stage.done, until=stage.block)
        return calls


def _output_rows(feed: Feed, layer: nn.Module, output: Tensor) -> Tensor:
    return output_rows(feed.names[layer], layer, output, feed.padding)


def _stop_if(condition: bool) -> None:
    if condition:
        raise Stop
