"""Undoes what calibration changes in tensors, for "refit" and after errors."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from ..utils.paging import paged_copy


class Backup(dict[Hashable, list[tuple[Tensor, Tensor]]]):
    """Holds on the CPU, for each key, the values of the tensors that are about to change."""

    def add(self, key: Hashable, tensors: Iterable[Tensor]) -> None:
        self[key] = [(tensor, paged_copy(tensor.detach())) for tensor in tensors]

    def restore_(self, keys: Iterable[Hashable] | None = None) -> None:
        """Give the tensors of these keys, or of all, their old values."""
        for key in self if keys is None else keys:
            for tensor, saved in self[key]:
                tensor.detach().copy_(saved)

    @contextmanager
    def restored(self, keys: Iterable[Hashable]) -> Iterator[None]:
        """Give the tensors of these keys their old values, until the context ends."""
        present = Backup()
        for key in (key for key in keys if key in self):
            present.add(key, (tensor for tensor, _ in self[key]))
        self.restore_(present.keys())
        yield
        present.restore_()
