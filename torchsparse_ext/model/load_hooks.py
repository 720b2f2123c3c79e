"""Starts a model's step count, with the hooks that let `load_state_dict` resume a run."""

from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from ..distributed.ddp import REPLICATED_BUFFERS, mark_replicated
from ..nn import SparseLayer
from ..pruning import Pruning, update_masks
from . import step_state
from .modules import prefix_of
from .step_state import COUNTERS, STEP, TOTAL_STEPS, restore_counters, state_of


def start_counting(model: nn.Module) -> None:
    if step_state.is_counting(model):
        return
    for name in COUNTERS:
        step_state.add_counter(model, name, 0)
    if any(parameter.is_meta for parameter in model.parameters()):
        state_of(model).meta_counts = (0, 0)
    mark_replicated(model, COUNTERS)  # or DDP would broadcast them before every forward pass
    hooks = [
        model.register_load_state_dict_pre_hook(check_checkpoint),
        model.register_load_state_dict_post_hook(after_load),
        model.register_state_dict_pre_hook(restore_counters),
    ]
    step_state.on_stop(model, hooks, [REPLICATED_BUFFERS])


def check_checkpoint(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Refuse a checkpoint of another run before any of it is loaded, and accept a dense one."""
    state, resumes = state_of(model), False
    was_meta = state.meta_counts is not None
    restore_counters(model)
    for name, layer in model.named_modules(prefix=prefix.rstrip(".")):
        if isinstance(layer, SparseLayer):
            layer.check_state(state_dict, prefix_of(name))
            keys = (f"{prefix_of(name)}{slot}._extra_state" for slot in layer.transforms())
            resumes |= any(isinstance(state_dict.get(key), Tensor) for key in keys)
    if was_meta and not resumes:  # any counts are the model's own, read before they had values
        for name in COUNTERS:
            state_dict.pop(prefix + name, None)
    step_state.check_counters(state_dict, prefix)
    if (key := prefix + TOTAL_STEPS) in state_dict:
        own_total = state.total_steps or step_state.read(model)[1]
        total = step_state.agreed_total(int(state_dict[key]), own_total) or 0
        state_dict[key] = state_dict[key].new_tensor(total)
        if state.meta_counts and prefix + STEP in state_dict:
            state.meta_counts = (int(state_dict[prefix + STEP]), total)
    elif not resumes:
        for name in COUNTERS:
            state_dict.setdefault(prefix + name, model.get_buffer(name))


def after_load(model: nn.Module, _: Any) -> None:
    """Rank each global pool again: layers rank a dense checkpoint one by one as it loads."""
    restore_counters(model)
    state_of(model).was_loaded = True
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
