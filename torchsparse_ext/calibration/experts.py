"""Splits the work on a stack of experts into a job for each expert."""

import math
from collections.abc import Iterator
from typing import Any

from ..nn import SparseConv1D, SparseLayer, SparseLinear
from ..nn.sparse import TRANSFORMS
from ..pruning import Pruning
from ..utils.module_attributes import set_child, shallow_copy
from .jobs import Job


def expert_jobs(job: Job) -> Iterator[Job]:
    """Yield a job for each expert, on a linear layer whose tensors are views of the stack's."""
    stack: Any = job.owner
    experts = len(stack.weight)
    if job.bits:
        stack.quantization.set_(job.bits)
    for expert in range(experts):
        layer = _linear_layer(stack, expert)
        part = Job(f"{job.name}, expert {expert}", [layer], bits=job.bits)
        if layer.pruning is not None and stack.pruning in job.sparsities:
            sparsity = job.sparsities[stack.pruning]
            part.sparsities[layer.pruning] = _share_of(stack.pruning, sparsity, expert, experts)
        yield part


def _linear_layer(stack: Any, expert: int) -> SparseLayer:
    layer: Any = shallow_copy(stack)
    layer.__class__ = SparseConv1D if stack.kind.swaps_sides else SparseLinear
    layer._parameters["weight"] = stack.weight.detach()[expert]
    for slot in TRANSFORMS:
        if (whole := getattr(stack, slot)) is None:
            continue
        part: Any = shallow_copy(whole)
        for name, axes in whole.axes().items():
            if 0 in axes:
                holder = part._parameters if name in part._parameters else part._buffers
                holder[name] = holder[name].detach().chunk(len(stack.weight), axes.index(0))[expert]
        if isinstance(part, Pruning):
            part.weight_shape = part.mask.shape
        set_child(layer, slot, part)
    return layer


def _share_of(pruning: Pruning, sparsity: float, expert: int, experts: int) -> float:
    """Return the sparsity for one expert, so that all prune as many units as the stack should."""
    if pruning.scope == "row":
        return sparsity
    units = pruning.mask.numel() // math.prod(pruning.pattern.unit_shape)
    pruned = round(sparsity * units)
    return (pruned * (expert + 1) // experts - pruned * expert // experts) / (units // experts)
