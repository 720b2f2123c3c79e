"""Finds, gathers and undoes what `fully_shard` and `parallelize_module` have done to a model."""

import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .ddp import Replicas, replica_groups
from .sharding import Sharding, is_sharded, whole
from .torch_internals import check_fsdp, forget_parameters_, remove_parallelism_

_FSDP_CLASS = "_class_under_fsdp"  # where `resharded` keeps the class that it takes off a module


def fsdp_modules(model: nn.Module) -> list[Any]:
    """Return the modules that were given to `fully_shard`, without importing FSDP."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]


def has_shards(model: nn.Module) -> bool:
    """Return whether FSDP or tensor parallel has sharded any of the model."""
    if "torch.distributed.tensor" not in sys.modules:
        return False
    return bool(fsdp_modules(model)) or any(map(is_sharded, model.parameters()))


def ranks_of(model: nn.Module) -> Replicas:
    """Return the ranks that hold a shard of the model, or a copy of it under DDP."""
    shardings = [Sharding.of(p) for p in model.parameters() if is_sharded(p)]
    groups = [group for sharding in shardings for group in sharding.all_groups]
    device = shardings[0].mesh.device_type if shardings else next(model.parameters()).device
    return Replicas(dict.fromkeys([*groups, *replica_groups(model.modules())]), device)


def reshard_(model: nn.Module) -> None:
    """Free the weights that FSDP leaves gathered after a forward pass with no backward pass."""
    for module in fsdp_modules(model):
        module.reshard()


@contextmanager
def resharded(model: nn.Module) -> Iterator[None]:
    """Let the caller convert the layers of a model that may be under FSDP.

    Inside, all weights are sharded, and each module has its own class instead of FSDP's subclass
    of it. Afterwards FSDP manages the converted modules, less any that were removed, such as
    those that held trained scores.
    """
    if modules := fsdp_modules(model):
        check_fsdp(modules)
    before = set(model.modules() if modules else ())
    for module in modules:
        module.reshard()
        vars(module)[_FSDP_CLASS], module.__class__ = type(module), type(module).__bases__[1]
    try:
        yield
    finally:
        # `make_whole_` may have taken them out of FSDP.
        if modules := [module for module in modules if _FSDP_CLASS in vars(module)]:
            for module in modules:
                module.__class__ = _fsdp_subclass(type(module), vars(module).pop(_FSDP_CLASS))
            removed = before.difference(model.modules())
            forget_parameters_((m for m in modules if m not in removed), removed)


def _fsdp_subclass(own: type, earlier: Any) -> type:
    """Return FSDP's subclass of `own`, modelled on the one that it made `earlier`."""
    mixin, base = earlier.__bases__
    members = {"__deepcopy__": earlier.__deepcopy__}
    return earlier if own is base else type(f"FSDP{own.__name__}", (mixin, own), members)


def gather_state(model: nn.Module, keep: bool) -> dict[str, Any]:
    """Gather the state dict one tensor at a time, onto the CPU of the ranks that `keep` it.

    Tied weights stay one tensor, which torch's `get_model_state_dict` would gather twice.
    """
    state, gathered = model.state_dict(keep_vars=True), {}
    for tensor in state.values():
        if is_sharded(tensor) and not tensor.is_meta and id(tensor) not in gathered:
            values = whole(tensor)
            gathered[id(tensor)] = values.cpu() if keep else None
    return {key: gathered.get(id(tensor), tensor) for key, tensor in state.items()}


@torch.inference_mode(False)
@torch.no_grad()
def make_whole_(model: nn.Module, unneeded: Container[int] = ()) -> None:
    """Inside `resharded`, turn a sharded model into an ordinary one, one tensor at a time.

    The weights whose ids are `unneeded` are about to be dropped, and get a shape but no values.
    """
    if not has_shards(model):
        return
    gathered: dict[Tensor, Tensor] = {}
    for module in model.modules():
        parameters = module.named_parameters(recurse=False, remove_duplicate=False)
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        for name, tensor in [*parameters, *buffers]:
            if is_sharded(tensor):
                if tensor not in gathered:
                    gathered[tensor] = _unsharded(tensor, id(tensor) in unneeded)
                setattr(module, name, gathered[tensor])
        remove_parallelism_(module, vars(module).pop(_FSDP_CLASS, None) is not None)


def _unsharded(tensor: Tensor, on_meta: bool) -> Tensor:
    shape, dtype = tensor.shape, tensor.dtype
    plain = torch.empty(shape, dtype=dtype, device="meta") if on_meta else whole(tensor)
    return nn.Parameter(plain, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else plain
