"""What a compressor does to keep its masks and ranges equal to those of the other ranks."""

from collections.abc import Sequence
from functools import partial

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..distributed import Sharding
from ..distributed.collectives import Group, max_
from ..distributed.ddp import join_wrappers, replica_groups, watch_for_outer_wrapper
from ..distributed.torch_internals import is_under_fsdp
from ..model import step_state
from ..model.modules import unwrap
from ..nn import SparseLayer
from ..quantization.activations import ActivationQuantizer, share_extremes_
from .plan import Assignment


def check_wrappers(model: nn.Module, assignments: Sequence[Assignment]) -> None:
    """Raise if a rule adds trained scores under DDP or FSDP, which would not know of them."""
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
    """Take note of any DDP wrapper within or around a model that has just been compressed.

    `needs_exchange` says whether its rules calibrate or train scores, which takes all ranks.
    """
    warning = (
        "The model is inside a DistributedDataParallel that compress() was not given, so this "
        "rank calibrates and trains scores alone, and the ranks will drift apart; to train "
        "on under DDP, call compress() before wrapping, or wrap the model anew."
    )
    root = unwrap(model)
    step_state.on_stop(root, watch_for_outer_wrapper(root, warning if needs_exchange else ""))
    join_wrappers(model)


def commit_ranges_(layers: Sequence[SparseLayer]) -> None:
    """Update the layers' static activation ranges from the extremes that all ranks have seen."""
    by_groups: dict[tuple[Group, ...], list[ActivationQuantizer]] = {}
    for layer in layers:
        if (quantizer := layer.activation_quantizer) is not None and quantizer.static:
            quantizer.gather_extremes_()
            groups = (*Sharding.of(layer.weight).all_groups, *replica_groups([quantizer]))
            by_groups.setdefault(groups, []).append(quantizer)
    for groups, quantizers in by_groups.items():
        if groups:
            share_extremes_(quantizers, partial(max_, groups=groups))
        for quantizer in quantizers:
            quantizer.commit_()
