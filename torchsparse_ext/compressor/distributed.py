"""What a compressor does to keep in step with those of the other ranks."""

from collections.abc import Sequence
from functools import partial

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..distributed import Sharding
from ..distributed.collectives import Group, max_
from ..distributed.ddp import join_wrappers, replica_groups, spare_buffers, wrappers_around
from ..distributed.fsdp import is_under_fsdp
from ..nn import SparseLayer
from ..quantization.activations import ActivationQuantizer, share_extremes_
from ..utils.errors import warn
from .plan import Assignment


def check_wrappers(model: nn.Module, assignments: Sequence[Assignment]) -> None:
    """DDP and FSDP average the gradients of just those parameters that they have found."""
    is_replicated = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    for assignment in assignments:
        for tie, transform in zip(assignment.ties, assignment.transforms, strict=True):
            is_managed = is_under_fsdp(tie.layers[0])
            if (is_replicated or is_managed) and any(True for _ in transform.parameters()):
                wrapper = "DistributedDataParallel" if is_replicated else "fully_shard"
                raise ValueError(
                    f"{tie.name or 'the model'}: {assignment.rule} adds scores to train, whose "
                    f"gradients {wrapper} would not average; call compress() before it."
                )


def join_ranks(model: nn.Module, needs_exchange: bool) -> None:
    """One rank may be working on `wrapper.module` alone, so that must never wait for the others."""
    join_wrappers(model)
    outer = wrappers_around(model)
    if not needs_exchange:
        for wrapper in outer:
            spare_buffers(wrapper, model)
    elif outer:
        warn(
            "The model is inside a DistributedDataParallel that compress() was not given, so this "
            "rank will calibrate and train scores alone, and the ranks will drift apart; to train "
            "on under DDP, call compress() before wrapping, or wrap the model anew."
        )


def commit_ranges_(layers: Sequence[SparseLayer]) -> None:
    """Moves the static ranges of their inputs, by what all ranks have seen."""
    pools: dict[tuple[Group, ...], list[ActivationQuantizer]] = {}
    for layer in layers:
        if (quantizer := layer.activation_quantizer) is not None and quantizer.static:
            groups = (*Sharding.of(layer.weight).all_groups, *replica_groups([quantizer]))
            pools.setdefault(groups, []).append(quantizer)
    for groups, quantizers in pools.items():
        if groups:
            share_extremes_(quantizers, partial(max_, groups=groups))
        for quantizer in quantizers:
            quantizer.commit_()
