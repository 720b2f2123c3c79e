"""Notices any change to a block: an attribute, a child, a tensor, a class or a config."""

from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.native import extension
from ..nn import PackedLayer
from .transformers_library import tables_behind

PLAN_ATTRIBUTE = "_fusion_plan"  # where a block keeps its plan, and so this snapshot


class Snapshot:
    """All the objects that a block consisted of. Writing to a tensor in place changes none."""

    def __init__(self, block: nn.Module, plain_class: type) -> None:
        self._modules = modules = [module for module in block.modules() if module is not block]
        # A tied layer's packed weight is an attribute of it, and the child of another.
        modules += {m.packed_weight for m in modules if isinstance(m, PackedLayer)} - {*modules}
        configs = {id(c): c for m in modules if hasattr(c := vars(m).get("config"), "__dict__")}
        self._own = _own_entries(block)
        self._classes = list(map(type, modules))

        tables = [t for m in (block, *modules) for t in (m._modules, m._parameters, m._buffers)]
        tables += map(vars, (*modules, *configs.values()))
        classes = list({plain_class, *self._classes})
        tables += {id(table): table for cls in classes for table in tables_behind(cls)}.values()
        self._tables: list[Any] = tables + classes
        self._entries = [v for table in (*tables, *map(vars, classes)) for v in _values(table)]

        tensors = (entry for entry in self._entries if type(entry) in (Tensor, nn.Parameter))
        self._tensors = [t for t in tensors if t.layout is torch.strided and t.numel()]
        self._floats = [tensor for tensor in self._tensors if tensor.is_floating_point()]
        self._memory = self._find_memory()
        # Holding the memory keeps a new tensor from appearing at an old address.
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        self._hooks = [t for m in modules for t in (m._forward_hooks, m._forward_pre_hooks)]
        self._watched = [*self._tensors, *self._tables, *self._hooks, *modules]
        self._version: int | None = None  # of those, when they last matched
        self.has_hooks = any(self._hooks)  # inside the block; `matches` keeps it up to date

    def matches(self, block: nn.Module) -> bool:
        version = extension.module.version_of(vars(block), self._watched)
        if version is None or version != self._version:
            own = _own_entries(block)
            if not (
                len(own) == len(self._own)
                and all(map(is_, own, self._own))
                and list(map(type, self._modules)) == self._classes
                and extension.module.holds_same_objects(self._tables, self._entries)
            ):
                return False
            self.has_hooks, self._version = any(self._hooks), version
        return self._find_memory() == self._memory

    def _find_memory(self) -> list[Any]:
        """Return what changes if a tensor is given other `data`, or another view of its own."""
        views = (*map(Tensor.is_contiguous, self._floats), *map(Tensor.numel, self._floats))
        return [*map(Tensor.data_ptr, self._tensors), *views]


def _own_entries(block: nn.Module) -> list[Any]:
    attributes = vars(block).copy()
    attributes.pop(PLAN_ATTRIBUTE, None)
    return list(attributes.values())


def _values(table: Any) -> Any:
    """Return a table's values in the order of its storage, which an OrderedDict may not follow."""
    return dict.values(table) if isinstance(table, dict) else table.values()
