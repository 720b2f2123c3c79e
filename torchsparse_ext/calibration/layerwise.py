"""Prunes and quantizes layer by layer, each on the activations of the compressed ones before it."""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from ..distributed.ddp import Replicas
from ..least_squares.moments import Moments
from ..utils.errors import and_more, located, warn
from ..utils.paging import will_use
from ..utils.progress import tracked
from .activations import OriginalModel, collect_inputs
from .allocation import allocate_, global_pools
from .backup import Backup
from .batch import Batch
from .block_cache import BlockCache, CacheMode, WrongCache
from .experts import expert_jobs
from .jobs import Job
from .sensitivity import Sensitivity
from .stages import CallOrder, Stage

_UNREACHED = "no batch reached it, so its weights alone decided; add some that do"
_RANKS_DIFFER = (
    "the ranks' first batches reach the layers in different orders, so only the first rank's data "
    "counted; begin with the same batch on all"
)
_TOO_FEW_TOKENS = "too little data, with fewer tokens than it has inputs; add batches"
_RARE_EXPERT = "too few tokens were routed to it, so its weights alone decided; add batches"
_OPAQUE = "its own forward may change what its weight multiplies, so its weights alone decided"

# An expert is fitted if it saw a token for this many inputs. With fewer, it would overfit.
_INPUTS_PER_TOKEN = 4


class Layerwise:
    """Carries out the jobs.

    If `is_untrained`, no optimizer step has adapted the model to its quantization, so the targets
    of "refit" come from the model with no weight or input quantized.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        jobs: Sequence[Job],
        backup: Backup,
        is_untrained: bool,
        replicas: Replicas,
    ) -> None:
        self._batches, self._backup, self._is_untrained = batches, backup, is_untrained
        self._order, self._sensitivity = CallOrder(batches[0], jobs), Sensitivity()
        self._warnings: dict[str, list[str]] = defaultdict(list)  # the layers for each message
        order = [[(job.name, s.is_summed) for job in s.jobs] for s in self._order.stages]
        self._ranks_differ = not replicas.agree_on(zlib.crc32(repr(order).encode()))
        self._replicas = Replicas() if self._ranks_differ else replicas

    def run(self) -> None:
        self._measure_sensitivity()
        with self._order.blocks.intercepted():
            for mode in self._order.cache_modes():
                with suppress(WrongCache):
                    self._carry_out_jobs(mode)
                    break
                # The cache suited the first batch but not all, so start again with a safer one.
                self._backup.restore_()
                self._warnings.clear()
        if self._ranks_differ:
            warn(f"{self._order.jobs[0].name or 'the model'}: {_RANKS_DIFFER}.")
        for message, names in self._warnings.items():
            warn(f"{names[0] or 'the model'}{and_more(names)}: {message}.")

    def _measure_sensitivity(self) -> None:
        """Measure it for the jobs that need it, and divide each global sparsity among layers."""
        pools = global_pools(self._order.jobs)
        pooled = {job for pool in pools for job in pool.values()}
        measured = [job for job in self._order.jobs if job in pooled or job.needs_sensitivity]
        # An expert is fitted without it, so only the ranking needs a stack's.
        measured = [job for job in measured if job in pooled or not job.owner.kind.is_stack]
        if layers := [job.measured_layer for job in measured if job.products]:
            self._sensitivity.measure_(self._batches, layers)
            self._sensitivity.all_reduce_(layers, self._replicas)
        for pool in pools:
            allocate_(pool, self._sensitivity)

    def _carry_out_jobs(self, mode: CacheMode | None) -> None:
        """Carry out all jobs, and raise WrongCache unless they got the model's true activations."""
        order, positions = self._order, self._order.blocks.positions
        caches = self._new_caches(mode)
        original = OriginalModel(self._new_caches(mode), order, self._backup, self._is_untrained)
        unverified = max(
            s.finished if s.block is None else positions[s.block] + 1 for s in order.stages
        )
        for stage in tracked("Calibrating", order.stages):
            with self._failing_together():
                # This cannot wait for the end, since a tied output head changes the embedding.
                if stage in order.groups and stage.finished == unverified:
                    for cache in caches:
                        cache.verify(unverified)
                    unverified = 0
                original.collect_targets_(order.groups.get(stage, []))
            if stage.jobs[0].owner.kind.is_stack:
                self._finish_experts(caches, stage)
                continue
            moments = self._moments(caches, stage, original) if stage.jobs[0].products else None
            for job in stage.jobs:
                with located(job.name), _in_float32(job):
                    self._finish(job, moments)
            del moments  # before the next are allocated
        with self._failing_together():
            for cache in caches:
                cache.verify(unverified)

    def _new_caches(self, mode: CacheMode | None) -> list[BlockCache]:
        return [BlockCache(batch, self._order.blocks, mode) for batch in self._batches]

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Raise WrongCache on all ranks if the enclosed code raises it on any."""
        has_failed = True
        with suppress(WrongCache):
            yield
            has_failed = False
        if self._replicas.any([has_failed])[0]:
            raise WrongCache

    def _moments(self, caches: list[BlockCache], stage: Stage, original: OriginalModel) -> Moments:
        """Return the statistics of the stage's inputs and targets, over all batches and ranks."""
        first, with_gram = stage.jobs[0], any(job.needs_gram for job in stage.jobs)
        widths = {job: len(job.owner.matrix()) for job in stage.jobs if job.needs_targets}
        will_use(first.owner)
        moments = Moments(first.owner.matrix(), widths, with_gram=with_gram)
        weights = self._sensitivity.of_tokens([j.owner for j in stage.jobs if j.needs_sensitivity])
        with self._failing_together():
            for cache in caches:
                calls = collect_inputs(cache, stage, with_residuals=bool(moments.targets))
                wanted = {job: original.targets.pop((job.owner, cache.batch), []) for job in widths}
                # Targets and token weights hold only for the very tokens that they were taken on.
                sizes = [-1 if call.is_routed else len(call.rows) for call in calls]
                moments.drop_targets_(job for job in widths if sizes != list(map(len, wanted[job])))
                weight = weights.get(cache.batch)
                weight = weight if weight is not None and sizes == [len(weight)] else None
                for index, call in enumerate(calls):
                    outputs = {
                        job: wanted[job][index].to(call.rows.device).float() - call.residual
                        for job in moments.targets
                    }
                    with _in_float32(first):
                        moments.add_(call.rows, outputs, weight)
            if caches[0].mode and not moments.is_finite and self._has_finite_inputs(stage):
                raise WrongCache  # unlike the first batch, one has read a dropped output's NaN
        if self._replicas:
            lost = self._replicas.any(job not in moments.targets for job in stage.jobs)
            moments.drop_targets_(itertools.compress(stage.jobs, lost))
            with _in_float32(first):
                moments.all_reduce_(self._replicas.sum_)
        moments.page_()
        return moments

    def _has_finite_inputs(self, stage: Stage) -> bool:
        """Return whether the stage's inputs are finite when the model runs with no cache."""
        calls = (call for cache in self._new_caches(None) for call in collect_inputs(cache, stage))
        return all(call.rows.isfinite().all() for call in calls)

    def _finish(self, job: Job, moments: Moments | None) -> None:
        if moments is None:
            if job.owner.is_opaque:
                self._warnings[_OPAQUE].append(job.name)
        elif not moments.tokens:
            self._warnings[_UNREACHED].append(job.name)
            moments = None
        else:
            _check_finite(moments)
            if moments.tokens < job.owner.matrix().shape[1]:
                self._warnings[_TOO_FEW_TOKENS].append(job.name)
        will_use(job.owner)
        self._backup.add(job, job.state())
        importance = self._sensitivity.of_outputs(job.measured_layer)
        job.finish_(moments, importance if job.needs_sensitivity else None)

    def _finish_experts(self, caches: list[BlockCache], stage: Stage) -> None:
        """Fit each expert of a stack to the tokens that were routed to it."""
        (stack,) = stage.jobs
        with self._failing_together():
            calls = (call for cache in caches for call in collect_inputs(cache, stage))
            inputs = [call.rows.split(call.counts) for call in calls]
        will_use(stack.owner)
        self._backup.add(stack, stack.state())
        for expert, job in enumerate(expert_jobs(stack)):
            with located(job.name), _in_float32(job):
                moments = Moments(matrix := job.owner.matrix(), {}, with_gram=job.needs_gram)
                for parts in inputs:
                    moments.add_(parts[expert], {}, None)
                if self._replicas:
                    moments.all_reduce_(self._replicas.sum_)
                _check_finite(moments)
                if is_rare := moments.tokens * _INPUTS_PER_TOKEN < matrix.shape[1]:
                    self._warnings[_RARE_EXPERT].append(job.name)
                job.finish_(None if is_rare else moments, None)


def _check_finite(moments: Moments) -> None:
    if not moments.is_finite:
        raise ValueError(
            "calibration met NaN or infinity here; check the batches, and that the model runs in "
            "this dtype"
        )


def _in_float32(job: Job) -> torch.autocast:
    return torch.autocast(job.owner.weight.device.type, enabled=False)
