"""Runs a model on sample batches, for the criteria, roundings and ranges that need to see data."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from ..distributed.ddp import Replicas
from ..distributed.fsdp import has_shards, ranks_of
from ..model.batches import Forward
from ..quantization import ActivationQuantizer
from .backup import Backup
from .batch_runner import BatchRunner
from .jobs import Job
from .layerwise import Layerwise, StartBar
from .ranges import calibrate_ranges


def calibrate(
    model: nn.Module,
    jobs: Sequence[Job],
    quantizers: Mapping[str, ActivationQuantizer],
    batches: Iterable[Any],
    forward: Forward | None,
    is_untrained: bool,
) -> None:
    """Carry out the jobs, then set static activation ranges. An error restores the model."""
    backup = Backup()
    _check_not_sharded(model, jobs)
    replicas = ranks_of(model)
    backup.add("ranges", (buffer for q in quantizers.values() for buffer in q.buffers()))
    with _evaluating(model), _progress_bars() as start_bar:
        try:
            with replicas.together():
                runner = BatchRunner(model, batches, forward)
                if jobs:
                    Layerwise(runner, jobs, backup, is_untrained, replicas).run(start_bar)
                    # Equal sums need not give equal results on different processors.
                    replicas.broadcast_(tensor for job in jobs for tensor in job.state())
                if any(quantizer.static for quantizer in quantizers.values()):
                    _check_equal_batch_counts(model, len(runner), replicas)
                    advance = start_bar("Finding ranges", len(runner))
                    calibrate_ranges(runner, quantizers, replicas, advance)
        except BaseException:
            backup.restore_()
            raise
    for pruning in (pruning for job in jobs for pruning in job.sparsities):
        pruning.sparsity = pruning.count_pruned() / pruning.mask.numel()


def _check_not_sharded(model: nn.Module, jobs: Sequence[Job]) -> None:
    if jobs and has_shards(model):
        raise ValueError(
            f"{jobs[0].name or 'the model'}: its rule needs whole weights to calibrate, and the "
            "model is sharded; call calibrate() before fully_shard or parallelize_module, or use "
            "DDP."
        )


def _check_equal_batch_counts(model: nn.Module, batches: int, replicas: Replicas) -> None:
    if has_shards(model) and not replicas.agree_on(batches):
        raise ValueError(
            f"calibrate() got {batches} batches here and another number on some other rank; a "
            "sharded model runs on all ranks together, so give each as many."
        )


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.inference_mode(False), torch.no_grad(), _uncompiled():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _uncompiled() -> AbstractContextManager[Any]:
    """Turn torch.compile off, since a graph calls no hook that was added after it was traced."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and it is slow to import
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


@contextmanager
def _progress_bars() -> Iterator[StartBar]:
    """Yield a function that starts a bar, which shows only in a terminal or a notebook."""
    from rich.console import Console  # here, to keep it out of the time to import the package
    from rich.progress import Progress

    console = Console(stderr=True)
    is_interactive = console.is_terminal or console.is_jupyter

    def start_bar(description: str, total: int) -> Callable[[], None]:
        return partial(bars.advance, bars.add_task(description, total=total))

    with Progress(console=console, transient=True, disable=not is_interactive) as bars:
        yield start_bar
