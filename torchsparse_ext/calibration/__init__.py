"""Runs a model on sample batches, for the criteria, roundings and ranges that need to see data."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from ..batches import Forward
from ..plan import Assignment
from ..quantization import ActivationQuantizer
from .backup import Backup
from .feed import Feed
from .jobs import find_jobs
from .layerwise import Layerwise, Task
from .ranges import calibrate_ranges


def calibrate(
    model: nn.Module,
    due: Sequence[tuple[Assignment, Any]],
    quantizers: Mapping[str, ActivationQuantizer],
    batches: Iterable[Any],
    forward: Forward | None,
    is_untrained: bool,
) -> None:
    """Takes the rules in `due` to their values, then sets the ranges. An error changes nothing."""
    feed, backup = Feed(model, batches, forward), Backup()
    jobs = find_jobs(due, feed.names)
    backup.add("ranges", (buffer for q in quantizers.values() for buffer in q.buffers()))
    with _evaluating(model), _progress_bars() as task:
        try:
            if jobs:
                Layerwise(feed, jobs, backup, is_untrained).run(task)
            if any(quantizer.static for quantizer in quantizers.values()):
                calibrate_ranges(feed, quantizers, task("Finding ranges", len(feed)))
        except BaseException:
            backup.restore_()
            raise
    for pruning in (pruning for job in jobs for pruning in job.sparsities):
        pruning.sparsity = pruning.count_pruned() / pruning.mask.numel()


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
    """A compiled graph calls no hook that was added after it was traced."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and it is slow to import
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


@contextmanager
def _progress_bars() -> Iterator[Task]:
    """On standard error, if someone is watching it."""
    from rich.console import Console  # here, to keep it out of the time to import the package
    from rich.progress import Progress

    console = Console(stderr=True)
    is_watched = console.is_terminal or console.is_jupyter

    def task(description: str, total: int) -> Callable[[], None]:
        return partial(bars.advance, bars.add_task(description, total=total))

    with Progress(console=console, transient=True, disable=not is_watched) as bars:
        yield task
