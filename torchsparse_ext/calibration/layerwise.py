"""Prunes and rounds the weights in the order of their calls, each on what those before it give."""

import zlib
from collections.abc import Callable, Sequence
from itertools import groupby

import torch

from ..distributed.ddp import Replicas
from ..least_squares.moments import Moments
from ..utils.errors import and_more, located, warn
from .allocation import allocate_, global_pools
from .backup import Backup
from .feed import Feed
from .jobs import Job
from .sensitivity import Sensitivity
from .stages import Route, Stage
from .streams import LiveStream, OriginalStream, Targets

Task = Callable[[str, int], Callable[[], None]]  # starts a progress bar, and returns its step

_UNREACHED = "no batch reached it, so its weights alone decided; add some that do"
_UNSHARED = (
    "the ranks' first batches reach the layers in different orders, so only the first rank's data "
    "counted; begin with the same batch on all"
)
_STARVED = "too little data, with fewer tokens than it has inputs; add batches"


class Layerwise:
    """Until a step has adapted a model to its rounding, the model to aim at is one with none."""

    def __init__(
        self,
        feed: Feed,
        jobs: Sequence[Job],
        backup: Backup,
        is_untrained: bool,
        replicas: Replicas,
    ) -> None:
        self._feed, self._jobs, self._backup = feed, jobs, backup
        self._route, self._sensitivity = Route(feed, jobs), Sensitivity()
        self._original = OriginalStream(feed, self._route, backup, unrounded=is_untrained)
        self._live = LiveStream(feed, self._route)
        self._doubts: dict[str, list[str]] = {}
        self._replicas = replicas
        order = [
            [(job.name, stage.is_summed) for job in stage.jobs] for stage in self._route.stages
        ]
        if replicas and not replicas.agree_on(zlib.crc32(repr(order).encode())):
            self._replicas, self._doubts[_UNSHARED] = Replicas(), [jobs[0].name]

    def run(self, task: Task) -> None:
        self._weigh_layers(task)
        advance = task("Calibrating", len(self._jobs))
        for _, group in groupby(self._route.stages, lambda stage: stage.block or id(stage)):
            stages = list(group)
            targets = self._original.targets(stages)
            for stage in stages:
                moments = self._moments(stage, targets)
                for job in stage.jobs:
                    with located(job.name), _in_float32(job):
                        self._finish(job, moments)
                    advance()
                del moments  # before the next are made
        for doubt, names in self._doubts.items():
            more = and_more(names)
            warn(f"{names[0] or 'the model'}{more}: {doubt}.")

    def _weigh_layers(self, task: Task) -> None:
        pools = global_pools(self._jobs)
        pooled = {job for pool in pools for job in pool.values()}
        weighed = [job for job in self._jobs if job in pooled or job.needs_sensitivity]
        if layers := [layer for job in weighed for layer in job.products[:1]]:
            self._sensitivity.measure_(self._feed, layers, task("Weighing layers", len(self._feed)))
            if self._replicas:
                self._sensitivity.share_(layers, self._replicas)
        for pool in pools:
            allocate_(pool, self._sensitivity)

    def _moments(self, stage: Stage, targets: Targets) -> Moments | None:
        first = stage.jobs[0]
        if not first.products:
            return None
        matrix, with_gram = first.owner.matrix(), any(job.needs_gram for job in stage.jobs)
        moments = Moments(matrix.shape[1], matrix.device, with_gram=with_gram)
        weights = self._sensitivity.of_tokens([j.owner for j in stage.jobs if j.needs_sensitivity])
        aimed = [job for job in stage.jobs if job.needs_targets]
        for batch in range(len(self._feed)):
            calls = self._live.calls(stage, batch, with_residuals=bool(aimed) and stage.is_summed)
            wanted = {job: targets.pop((job, batch)) for job in aimed}
            # Targets and weights count only for the very tokens that they were taken on.
            sizes = [-1 if call.is_selection else len(call.inputs) for call in calls]
            aimed = [job for job in aimed if sizes == list(map(len, wanted[job]))]
            weight = weights.get(batch)
            weight = weight if weight is not None and sizes == [len(weight)] else None
            for index, call in enumerate(calls):
                goals = {
                    j: wanted[j][index].to(matrix.device).float() - call.residual for j in aimed
                }
                with _in_float32(first):
                    moments.add_(call.inputs, goals, weight)
        if self._replicas:
            lost = self._replicas.any(job not in aimed for job in stage.jobs)
            aimed = [job for job, is_lost in zip(stage.jobs, lost, strict=True) if not is_lost]
            with _in_float32(first):
                moments.share_({job: len(job.owner.matrix()) for job in aimed}, self._replicas.sum_)
        moments.keep_targets_(aimed)
        return moments

    def _finish(self, job: Job, moments: Moments | None) -> None:
        if moments is not None:
            if not moments.tokens:
                self._doubts.setdefault(_UNREACHED, []).append(job.name)
                moments = None
            elif not moments.is_finite:
                raise ValueError(
                    "calibration met NaN or infinity here; check the batches, and that the model "
                    "runs in this dtype"
                )
            elif moments.tokens < job.owner.matrix().shape[1]:
                self._doubts.setdefault(_STARVED, []).append(job.name)
        self._backup.add(job, job.state())
        is_weighed = job.needs_sensitivity and job.products
        job.finish_(moments, self._sensitivity.of_outputs(job.products[0]) if is_weighed else None)


def _in_float32(job: Job) -> torch.autocast:
    return torch.autocast(job.owner.weight.device.type, enabled=False)
