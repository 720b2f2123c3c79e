"""Caches a value computed from a tensor, until that tensor is written to or freed."""

from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

Value = TypeVar("Value")

# torch has no public way to read a version counter. Without this one, writes go unnoticed.
SEES_WRITES = hasattr(Tensor, "_version")


class Memo(Generic[Value]):
    """A cache keyed by storage, because backward and compiled graphs make new views every time.

    A cached item must not refer to its tensor, or neither is ever freed.
    """

    def __init__(self) -> None:
        self._cache: WeakKeyDictionary[UntypedStorage, dict[Any, tuple[int, Value]]]
        self._cache = WeakKeyDictionary()

    def get(self, tensor: Tensor, *, even_stale: bool = False) -> Value | None:
        version, item = self._cache.get(tensor.untyped_storage(), {}).get(_view(tensor), (0, None))
        # Not ==: the views that a compiled graph makes count their writes from zero again.
        return item if even_stale or version_of(tensor) <= version else None

    def set(self, tensor: Tensor, item: Value) -> Value:
        by_view = self._cache.setdefault(tensor.untyped_storage(), {})
        by_view[_view(tensor)] = version_of(tensor), item
        return item


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def version_of(tensor: Tensor) -> int:
    """Return a number that grows whenever torch sees the tensor written to."""
    return tensor._version if SEES_WRITES and not tensor.is_inference() else 0
