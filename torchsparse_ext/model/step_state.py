"""The step count, kept on the model so that its state dict is the whole training state.

Nothing here refers to a compressor, so a copied or pickled model stands on its own.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..distributed.ddp import REPLICATED_BUFFERS, mark_replicated
from ..nn import SparseLayer
from ..nn.kind import remove_attributes
from ..pruning import Pruning, update_masks
from ..transform import count_from_tensor
from .counters import EXACT, restore_counters, set_counter

STEP, TOTAL_STEPS = "compression_step", "compression_total_steps"  # the latter is 0 until known
COUNTERS = (STEP, TOTAL_STEPS)
_HOOKS, _ATTRIBUTES = "_compression_hooks", "_compression_attributes"
_LOADED = "_compression_was_loaded"
_TOTAL = "_compression_total"  # a copy: torch.distributed.checkpoint loads straight into buffers
_HELD = "_compression_counts"  # while the model is on the meta device, where buffers have no values


def is_tracked(model: nn.Module) -> bool:
    return STEP in model._buffers


def initial_state(device: torch.device) -> dict[str, Tensor]:
    with torch.inference_mode(False):
        return {name: torch.tensor(0, device=device) for name in COUNTERS}


def start_tracking(model: nn.Module) -> None:
    if is_tracked(model):
        return
    for name, counter in initial_state(next(model.parameters()).device).items():
        set_counter(model, name, counter)
    mark_replicated(model, COUNTERS)  # or DDP would make an exchange of every forward pass
    hooks = [
        model.register_load_state_dict_pre_hook(check_checkpoint),
        model.register_load_state_dict_post_hook(_note_counts),
        model.register_load_state_dict_post_hook(_rerank_pools),
        model.register_state_dict_pre_hook(_restore_counts),
    ]
    if any(parameter.is_meta for parameter in model.parameters()):
        vars(model)[_HELD] = (0, 0)
    on_stop(model, hooks, [_HELD, EXACT, _TOTAL, REPLICATED_BUFFERS])


def _restore_counts(model: nn.Module, *_: Any) -> None:
    """Into the buffers, once they have memory, or after a cast: bfloat16 stops counting at 256."""
    if _HELD in vars(model) and not any(parameter.is_meta for parameter in model.parameters()):
        counters = initial_state(next(model.parameters()).device)
        for name, count in zip(COUNTERS, vars(model).pop(_HELD), strict=True):
            set_counter(model, name, counters[name].fill_(count))
    restore_counters(model)


def _note_counts(model: nn.Module, _: Any) -> None:
    restore_counters(model)


def on_stop(model: nn.Module, hooks: Sequence[RemovableHandle], names: Sequence[str] = ()) -> None:
    """Hooks and attributes of the model that are to go when the count does."""
    vars(model)[_HOOKS] = [*vars(model).get(_HOOKS, ()), *hooks]
    vars(model)[_ATTRIBUTES] = [*vars(model).get(_ATTRIBUTES, ()), *names]


def stop_tracking(model: nn.Module) -> None:
    for handle in vars(model).get(_HOOKS, ()):
        handle.remove()
    remove_attributes(model, *vars(model).get(_ATTRIBUTES, ()), *COUNTERS)
    remove_attributes(model, _HOOKS, _ATTRIBUTES, _LOADED)


def read(model: nn.Module) -> tuple[int, int | None]:
    """The finished steps, and `total_steps`."""
    if not is_tracked(model):
        return 0, None
    _restore_counts(model)
    step, total_steps = vars(model).get(_HELD) or (int(model.get_buffer(n)) for n in COUNTERS)
    return step, total_steps or None


def write(model: nn.Module, step: int, total_steps: int | None) -> None:
    _restore_counts(model)
    counts = (step, total_steps or 0)
    if _HELD in vars(model):
        vars(model)[_HELD] = counts
    for name, count in zip(COUNTERS, counts, strict=True):
        model.get_buffer(name).fill_(count)
    vars(model)[_TOTAL] = total_steps
    vars(model).pop(_LOADED, None)


def was_loaded(model: nn.Module) -> bool:
    """Whether a checkpoint has come in since the last `write`."""
    return _LOADED in vars(model)


def agreed_total(saved: int | None, given: int | None) -> int | None:
    if saved and given and saved != given:
        raise ValueError(
            f"total_steps is {given}, but the run being resumed has {saved}, and its schedules "
            f"would shift; pass total_steps={saved}."
        )
    return saved or given


def check_counters(state_dict: Mapping[str, Any], prefix: str) -> None:
    for key in (prefix + name for name in COUNTERS):
        if key in state_dict:
            count_from_tensor(key, state_dict[key])


def check_checkpoint(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Refuses a checkpoint of another run before any of it is loaded, and admits a dense one."""
    was_held, resumes = _HELD in vars(model), False
    _restore_counts(model)
    for name, layer in model.named_modules(prefix=prefix.rstrip(".")):
        if isinstance(layer, SparseLayer):
            own = f"{name}." if name else ""
            layer.check_state(state_dict, own)
            settings = (state_dict.get(f"{own}{slot}._extra_state") for slot in layer.transforms())
            resumes |= any(isinstance(saved, Tensor) for saved in settings)
    if was_held and not resumes:  # any counts are then the model's own, read before they had values
        for name in COUNTERS:
            state_dict.pop(prefix + name, None)
    check_counters(state_dict, prefix)
    total_key = prefix + TOTAL_STEPS
    if total_key in state_dict:
        total = agreed_total(int(state_dict[total_key]), vars(model).get(_TOTAL) or read(model)[1])
        state_dict[total_key] = state_dict[total_key].new_tensor(total or 0)
        if _HELD in vars(model) and prefix + STEP in state_dict:
            vars(model)[_HELD] = (int(state_dict[prefix + STEP]), total or 0)
    elif not resumes:
        for name in COUNTERS:
            state_dict.setdefault(prefix + name, model.get_buffer(name))


def _rerank_pools(model: nn.Module, _: Any) -> None:
    """Layers rank a dense checkpoint one by one as it loads; global scope needs them together."""
    vars(model)[_LOADED] = True
    pools: dict[int, list[tuple[Pruning, SparseLayer]]] = defaultdict(list)
    for layer in (module for module in model.modules() if isinstance(module, SparseLayer)):
        for pruning in layer.transforms().values():
            if isinstance(pruning, Pruning) and pruning.scope == "global":
                pools[pruning.pool].append((pruning, layer))
    for pool in pools.values():
        if any(layer.was_reranked for _, layer in pool) and not any(p.is_meta for p, _ in pool):
            pruned = sum(pruning.sparsity * pruning.mask.numel() for pruning, _ in pool)
            total = sum(pruning.mask.numel() for pruning, _ in pool)
            for pruning, _ in pool:
                pruning.mask.fill_(True)
            update_masks([(pruning, layer.matrix()) for pruning, layer in pool], pruned / total)
