"""Prunes and quantizes layer by layer, each on the activations of the compressed ones before it."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from ..distributed.ddp import Replicas
from ..least_squares.moments import Moments
from ..utils.errors import and_more, located, warn
from .activations import OriginalModel, Targets, collect_calls
from .allocation import allocate_, global_pools
from .backup import Backup
from .batch_runner import BatchRunner
from .block_cache import BlockCache, CacheMode
from .jobs import Job
from .sensitivity import Sensitivity
from .stages import CallOrder, Stage

# Starts a progress bar with a description and a total, and returns the function that advances it.
StartBar = Callable[[str, int], Callable[[], None]]

_UNREACHED = "no batch reached it, so its weights alone decided; add some that do"
_RANKS_DIFFER = (
    "the ranks' first batches reach the layers in different orders, so only the first rank's data "
    "counted; begin with the same batch on all"
)
_TOO_FEW_TOKENS = "too little data, with fewer tokens than it has inputs; add batches"


class Layerwise:
    """Carries out the jobs.

    If `is_untrained`, no optimizer step has adapted the model to its quantization, so the targets
    of "refit" come from the model with no weight quantized.
    """

    def __init__(
        self,
        runner: BatchRunner,
        jobs: Sequence[Job],
        backup: Backup,
        is_untrained: bool,
        replicas: Replicas,
    ) -> None:
        self._runner, self._jobs, self._backup = runner, jobs, backup
        self._order, self._sensitivity = CallOrder(runner, jobs), Sensitivity()
        self._original = OriginalModel(runner, self._order, backup, unquantized=is_untrained)
        self._warnings: dict[str, list[str]] = defaultdict(list)  # the layers for each message
        order = [[(job.name, s.is_summed) for job in s.jobs] for s in self._order.stages]
        self._ranks_differ = replicas and not replicas.agree_on(zlib.crc32(repr(order).encode()))
        self._replicas = Replicas() if self._ranks_differ else replicas

    def run(self, start_bar: StartBar) -> None:
        self._measure_sensitivity(start_bar)
        with self._order.blocks.intercepted():
            modes = self._order.cache_modes()
            mode = next(modes)
            while True:
                has_failed = not self._try_jobs(mode, start_bar("Calibrating", len(self._jobs)))
                if not self._replicas.any([has_failed])[0]:
                    break
                # The cache suited the first batch but not all, so start again with a safer one.
                self._backup.restore_()
                self._warnings.clear()
                mode = next(modes) if has_failed else mode
        if self._ranks_differ:
            warn(f"{self._jobs[0].name or 'the model'}: {_RANKS_DIFFER}.")
        for message, names in self._warnings.items():
            warn(f"{names[0] or 'the model'}{and_more(names)}: {message}.")

    def _try_jobs(self, mode: CacheMode | None, advance: Callable[[], None]) -> bool:
        """Carry out all jobs, and return whether they got the model's true activations."""
        order, positions = self._order, self._order.blocks.positions
        cache, original_cache = (BlockCache(self._runner, order.blocks, mode) for _ in range(2))
        unverified = max(
            s.finished if s.block is None else positions[s.block] + 1 for s in order.stages
        )
        for stages in order.groups:
            # This cannot wait for the end, since a tied output head changes the embedding.
            if stages[0].finished == unverified:
                cache.verify(unverified)
                unverified = 0
            targets = self._original.targets(original_cache, stages)
            for stage in stages:
                moments = self._moments(cache, stage, targets)
                for job in stage.jobs:
                    with located(job.name), _in_float32(job):
                        self._finish(job, moments)
                    advance()
                del moments  # before the next are allocated
        cache.verify(unverified)
        return not (cache.has_failed or original_cache.has_failed)

    def _measure_sensitivity(self, start_bar: StartBar) -> None:
        """Measure it for the jobs that need it, and divide each global sparsity among layers."""
        pools = global_pools(self._jobs)
        pooled = {job for pool in pools for job in pool.values()}
        measured = [job for job in self._jobs if job in pooled or job.needs_sensitivity]
        if layers := [layer for job in measured for layer in job.products[:1]]:
            advance = start_bar("Measuring sensitivity", len(self._runner))
            self._sensitivity.measure_(self._runner, layers, advance)
            if self._replicas:
                self._sensitivity.all_reduce_(layers, self._replicas)
        for pool in pools:
            allocate_(pool, self._sensitivity)

    def _moments(self, cache: BlockCache, stage: Stage, targets: Targets) -> Moments | None:
        first = stage.jobs[0]
        if not first.products:
            return None
        matrix, with_gram = first.owner.matrix(), any(job.needs_gram for job in stage.jobs)
        moments = Moments(matrix.shape[1], matrix.device, with_gram=with_gram)
        weights = self._sensitivity.of_tokens([j.owner for j in stage.jobs if j.needs_sensitivity])
        with_targets = [job for job in stage.jobs if job.needs_targets]
        for batch in range(len(self._runner)):
            with_residuals = bool(with_targets) and stage.is_summed
            calls = collect_calls(self._runner, cache, stage, batch, with_residuals)
            wanted = {job: targets.pop((job, batch)) for job in with_targets}
            # Targets and token weights are valid only for the very tokens that they were taken on.
            sizes = [-1 if call.is_routed else len(call.inputs) for call in calls]
            with_targets = [job for job in with_targets if sizes == list(map(len, wanted[job]))]
            weight = weights.get(batch)
            weight = weight if weight is not None and sizes == [len(weight)] else None
            for index, call in enumerate(calls):
                outputs = {
                    job: wanted[job][index].to(matrix.device).float() - call.residual
                    for job in with_targets
                }
                with _in_float32(first):
                    moments.add_(call.inputs, outputs, weight)
        if cache.mode and not moments.is_finite and self._has_finite_inputs(stage):
            cache.has_failed = True  # unlike the first batch, one has read a dropped output's NaN
            moments = Moments(matrix.shape[1], matrix.device, with_gram=with_gram)
        if self._replicas:
            lost = self._replicas.any(job not in with_targets for job in stage.jobs)
            with_targets = [j for j, is_lost in zip(stage.jobs, lost, strict=True) if not is_lost]
            widths = {job: len(job.owner.matrix()) for job in with_targets}
            with _in_float32(first):
                moments.all_reduce_(widths, self._replicas.sum_)
        moments.keep_targets_(with_targets)
        return moments

    def _has_finite_inputs(self, stage: Stage) -> bool:
        """Return whether the stage's inputs are finite when the model runs with no cache."""
        uncached = BlockCache(self._runner, self._order.blocks, mode=None)
        return all(
            call.inputs.isfinite().all()
            for batch in range(len(self._runner))
            for call in collect_calls(self._runner, uncached, stage, batch, with_residuals=False)
        )

    def _finish(self, job: Job, moments: Moments | None) -> None:
        if moments is not None:
            if not moments.tokens:
                self._warnings[_UNREACHED].append(job.name)
                moments = None
            elif not moments.is_finite:
                raise ValueError(
                    "calibration met NaN or infinity here; check the batches, and that the model "
                    "runs in this dtype"
                )
            elif moments.tokens < job.owner.matrix().shape[1]:
                self._warnings[_TOO_FEW_TOKENS].append(job.name)
        self._backup.add(job, job.state())
        layers = job.products if job.needs_sensitivity else []
        job.finish_(moments, self._sensitivity.of_outputs(layers[0]) if layers else None)


def _in_float32(job: Job) -> torch.autocast:
    return torch.autocast(job.owner.weight.device.type, enabled=False)
