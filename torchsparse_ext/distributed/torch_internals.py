"""The private names of DDP and FSDP2 that we rely on, and the check that torch still has them.

torch has no public way to undo `fully_shard` or `parallelize_module`, to take a parameter out of
FSDP, or to find the DDP wrapper around a module.

`fsdp.resharded` makes the check before any change.
"""

from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..utils.errors import warn

_MANAGED = "_is_fsdp_managed_module"


def running_ddp() -> DistributedDataParallel | None:
    """Return the DDP wrapper whose forward pass is running now, if there is one."""
    return getattr(DistributedDataParallel, "_active_ddp_module", None)


def check_ddp() -> None:
    """Warn if `running_ddp` can find no wrapper with this torch."""
    if not hasattr(DistributedDataParallel, "_active_ddp_module"):
        warn(
            f"torch {torch.__version__} has no DistributedDataParallel._active_ddp_module, so a "
            "wrapper around this model would go unnoticed; always compress before wrapping."
        )


def check_fsdp(modules: Iterable[Any]) -> None:
    """Raise unless these FSDP modules have each private name that the functions below use."""
    try:  # each name is only read
        _registries()
        for group, _ in _parameter_groups(modules):
            _, owners = group.lazy_init, [p._module_info.module for p in group.fsdp_params]
            if type(group.modules[0]).__name__.startswith("FSDP"):  # `replicate` marks no module
                _ = [(owner._forward_hooks, getattr(owner, _MANAGED)) for owner in owners]
    except (AttributeError, ImportError) as error:
        raise RuntimeError(
            f"torch {torch.__version__} lacks a private name of FSDP that torchsparse_ext needs "
            f"({error}). Nothing was changed; upgrade torchsparse_ext, or use torch 2.8 to 2.16."
        ) from error


def is_under_fsdp(module: nn.Module) -> bool:
    """Return whether `fully_shard` manages the module's parameters, directly or from a parent."""
    return vars(module).get(_MANAGED, False)


def forget_parameters_(modules: Iterable[Any], removed: Container[nn.Module]) -> None:
    """Stop these FSDP modules from gathering the parameters of `removed` submodules."""
    for group, has_run in _parameter_groups(modules):
        remaining = [p for p in group.fsdp_params if p._module_info.module not in removed]
        if len(remaining) < len(group.fsdp_params):
            group.fsdp_params[:] = remaining
            if has_run:  # its first forward pass derived more state from that list
                group.lazy_init()


def remove_parallelism_(module: nn.Module, is_fsdp_module: bool) -> None:
    """Remove the hooks and attributes that FSDP and tensor parallel have put on one module."""
    state = vars(module)
    tables = [t for name, t in state.items() if "_hooks" in name and isinstance(t, dict)]
    ids = {key for table in tables for key, hook in table.items() if _is_parallel_hook(hook)}
    for table in tables:
        for key in ids & table.keys():
            # Tables such as `_forward_hooks_with_kwargs` hold True under the id of a hook.
            if table[key] is True or _is_parallel_hook(table[key]):
                del table[key]
    states, *keys = _registries() if is_fsdp_module else ({},)
    states.pop(module, None)
    for name in ("_distribute_module_applied", "_fsdp_use_orig_params", _MANAGED, *keys):
        state.pop(name, None)


def _is_parallel_hook(hook: Any) -> bool:
    defined_in = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return defined_in.startswith(("torch.distributed.fsdp", "torch.distributed.tensor"))


def _parameter_groups(modules: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
    """Yield each of FSDP's parameter groups once, with whether it has had a forward pass."""
    # Modules that were given to `fully_shard` in one list share a state.
    for state in dict.fromkeys(module._get_fsdp_state() for module in modules):
        has_many = hasattr(state, "_fsdp_param_groups")  # torch 2.8 has one group, or None
        groups = state._fsdp_param_groups if has_many else [state._fsdp_param_group]
        yield from ((group, state._is_root is not None) for group in groups if group)


def _registries() -> tuple[Any, str, str]:
    """Return torch's table of FSDP states, and the keys of its two attributes on an FSDP module."""
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed._composable_state import _module_state_mapping

    return _module_state_mapping, REGISTRY_KEY, STATE_KEY
