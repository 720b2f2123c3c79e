"""Remembers something about a tensor's contents until it is written to or freed."""

from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

Fact = TypeVar("Fact")


class Memo(Generic[Fact]):
    """Goes by storage, because backward and compiled graphs see a tensor through ever new views.

    A fact must not refer to its tensor, or neither is ever freed.
    """

    def __init__(self) -> None:
        self._facts: WeakKeyDictionary[UntypedStorage, dict[Any, tuple[int, Fact]]]
        self._facts = WeakKeyDictionary()

    def get(self, tensor: Tensor, *, even_stale: bool = False) -> Fact | None:
        version, fact = self._facts.get(tensor.untyped_storage(), {}).get(_view(tensor), (0, None))
        # Not ==: the views that a compiled graph makes count their writes from zero again.
        return fact if even_stale or _version(tensor) <= version else None

    def set(self, tensor: Tensor, fact: Fact) -> Fact:
        self._facts.setdefault(tensor.untyped_storage(), {})[_view(tensor)] = _version(tensor), fact
        return fact


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
