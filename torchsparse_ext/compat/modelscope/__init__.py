"""ModelScope's sparsity and optimizer hooks, for its trainer or for a training loop like it."""

from ._hook import Hook, Priority, get_priority, register_with_modelscope, sort_hooks
from ._optimizer_hook import NoneOptimizerHook, OptimizerHook, OptimizerProcessor
from ._pst import (
    SparseBinarizer,
    SparseLinear,
    convert_sparse_network,
    generate_sparse_model,
    schedule_sparsity_ratio,
    update_network_sparsity,
)
from ._sparsity_hook import SparsityHook

__all__ = [
    "Hook",
    "NoneOptimizerHook",
    "OptimizerHook",
    "OptimizerProcessor",
    "Priority",
    "SparseBinarizer",
    "SparseLinear",
    "SparsityHook",
    "convert_sparse_network",
    "generate_sparse_model",
    "get_priority",
    "register_with_modelscope",
    "schedule_sparsity_ratio",
    "sort_hooks",
    "update_network_sparsity",
]
