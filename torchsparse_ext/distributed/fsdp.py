"""What `fully_shard` and `parallelize_module` have done to a model, and undoing it."""

import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .ddp import Replicas, replica_groups
from .sharding import Sharding, is_sharded, whole

_HOOKS = (
    *("_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
_HOOK_FLAGS = (
    *("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs"),
    "_forward_hooks_always_called",
)
_MARKS = ("_distribute_module_applied", "_is_fsdp_managed_module", "_fsdp_use_orig_params")
_FSDP_CLASS = "_class_under_fsdp"


def fsdp_modules(model: nn.Module) -> list[Any]:
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]


def is_under_fsdp(module: nn.Module) -> bool:
    """Whether `fully_shard` has taken its parameters, through itself or a parent."""
    return vars(module).get("_is_fsdp_managed_module", False)


def has_shards(model: nn.Module) -> bool:
    if "torch.distributed.tensor" not in sys.modules:
        return False
    return bool(fsdp_modules(model)) or any(map(is_sharded, model.parameters()))


def ranks_of(model: nn.Module) -> Replicas:
    """All that hold a shard of the model, or a copy of it under DDP."""
    shardings = [
        Sharding.of(parameter) for parameter in model.parameters() if is_sharded(parameter)
    ]
    groups = [group for sharding in shardings for group in sharding.all_groups]
    device = shardings[0].mesh.device_type if shardings else next(model.parameters()).device
    return Replicas(dict.fromkeys([*groups, *replica_groups(model.modules())]), device)


def reshard_(model: nn.Module) -> None:
    """FSDP leaves some weights gathered after a forward pass that no backward pass follows."""
    for module in fsdp_modules(model):
        module.reshard()


@contextmanager
def resharded(model: nn.Module) -> Iterator[None]:
    """Meanwhile, all weights are sharded, and modules have their own classes, which may change."""
    reshard_(model)
    modules = fsdp_modules(model)
    for module in modules:
        vars(module)[_FSDP_CLASS], module.__class__ = type(module), type(module).__bases__[1]
    try:
        yield
    finally:
        for module in modules:
            if (mixed := vars(module).pop(_FSDP_CLASS, None)) is not None:
                module.__class__ = _mixed_like(mixed, type(module))
                _forget_removed_parameters(module)


def _mixed_like(mixed: Any, own: type) -> type:
    mixin, before = mixed.__bases__
    if own is before:
        return mixed
    return type(f"FSDP{own.__name__}", (mixin, own), {"__deepcopy__": mixed.__deepcopy__})


def _forget_removed_parameters(module: Any) -> None:
    """Or FSDP would keep the scores of a finalized model, and go on gathering them."""
    state, present = module._get_fsdp_state(), set(module.modules())
    if hasattr(state, "_fsdp_param_groups"):
        groups = state._fsdp_param_groups
    else:
        groups = [state._fsdp_param_group] if state._fsdp_param_group else []
    for group in groups:
        if len(group.modules) > 1:
            present.update(part for member in group.modules for part in member.modules())
        kept = [p for p in group.fsdp_params if p._module_info.module in present]
        if len(kept) < len(group.fsdp_params):
            group.fsdp_params[:] = kept
            if state._is_root is not None:  # it has run, and holds what it derived from that list
                group.lazy_init()


def gather_state(model: nn.Module, keep: bool) -> dict[str, Any]:
    """The state dict, gathered a tensor at a time; on the CPU of the ranks that `keep` it."""
    state, gathered = model.state_dict(keep_vars=True), {}
    for tensor in state.values():
        if is_sharded(tensor) and not tensor.is_meta and id(tensor) not in gathered:
            values = whole(tensor)
            gathered[id(tensor)] = values.cpu() if keep else None
    return {key: gathered.get(id(tensor), tensor) for key, tensor in state.items()}


@torch.no_grad()
def make_whole_(model: nn.Module, unneeded: Container[int] = ()) -> None:
    """Turns a model `resharded` into an ordinary one, a tensor at a time.

    The weights whose ids are `unneeded` are about to be dropped, and get a shape but no values.
    """
    if not has_shards(model):
        return
    gathered: dict[int, tuple[Tensor, Tensor]] = {}
    for module in model.modules():
        tensors: Any
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if is_sharded(tensor):
                    if id(tensor) not in gathered:
                        gathered[id(tensor)] = tensor, _whole(tensor, id(tensor) in unneeded)
                    tensors[name] = gathered[id(tensor)][1]
        _remove_parallelism(module)


def _whole(tensor: Tensor, is_unneeded: bool) -> Tensor:
    with torch.inference_mode(False):
        if is_unneeded:
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        else:
            values = whole(tensor)
        is_parameter = isinstance(tensor, nn.Parameter)
        return nn.Parameter(values, tensor.requires_grad) if is_parameter else values


def _remove_parallelism(module: nn.Module) -> None:
    """torch has no call for this. Its hooks are known by the modules that define them."""
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed._composable_state import _module_state_mapping

    state = vars(module)
    for hooks in (state[name] for name in _HOOKS):
        for key in [key for key, hook in hooks.items() if _is_for_parallelism(hook)]:
            for table in (hooks, *(state[name] for name in _HOOK_FLAGS)):
                table.pop(key, None)
    if state.pop(_FSDP_CLASS, None) is not None:
        _module_state_mapping.pop(module, None)
        for key in (REGISTRY_KEY, STATE_KEY):
            state.pop(key, None)
    for mark in _MARKS:
        state.pop(mark, None)


def _is_for_parallelism(hook: Any) -> bool:
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return home.startswith(("torch.distributed.fsdp", "torch.distributed.tensor"))
