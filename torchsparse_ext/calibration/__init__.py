"""Runs a model on sample batches, for the criteria, roundings and ranges that need to see data."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from ..distributed.fsdp import has_shards, ranks_of
from ..model.batches import Forward
from ..model.rollback import restoring
from ..ops._masked_matmul import measure_mask
from ..quantization import ActivationQuantizer
from .backup import Backup
from .batch import read_batches
from .jobs import Job
from .layerwise import Layerwise
from .ranges import calibrate_ranges


def calibrate(
    model: nn.Module,
    jobs: Sequence[Job],
    quantizers: Mapping[str, ActivationQuantizer],
    data: Iterable[Any],
    forward: Forward | None,
    is_untrained: bool,
) -> None:
    """Carry out the jobs, then set static activation ranges. An error restores the model."""
    if jobs and has_shards(model):
        raise ValueError(
            f"{jobs[0].name or 'the model'}: its rule needs whole weights to calibrate, and the "
            "model is sharded; call calibrate() before fully_shard or parallelize_module, or use "
            "DDP."
        )
    backup, replicas = Backup(), ranks_of(model)
    backup.add("ranges", (buffer for q in quantizers.values() for buffer in q.buffers()))
    with restoring(model.modules(), "training"), torch.inference_mode(False), torch.no_grad():
        model.eval()
        try:
            with replicas.together(), _uncompiled():
                batches = read_batches(model, data, forward)
                if jobs:
                    Layerwise(batches, jobs, backup, is_untrained, replicas).run()
                    # Equal sums need not give equal results on different processors.
                    replicas.broadcast_(tensor for job in jobs for tensor in job.state())
                if any(quantizer.static for quantizer in quantizers.values()):
                    calibrate_ranges(batches, quantizers, replicas)
        except BaseException:
            backup.restore_()
            raise
    for pruning in (pruning for job in jobs for pruning in job.sparsities):
        pruning.sparsity = pruning.count_pruned() / pruning.mask.numel()
        measure_mask(pruning.mask)


def _uncompiled() -> AbstractContextManager[Any]:
    """Turn torch.compile off, since a graph calls no hook that was added after it was traced."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and it is slow to import
        return nullcontext()
    return torch.compiler.set_stance("force_eager")
