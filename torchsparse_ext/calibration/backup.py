"""Copies of the tensors that calibration changes, for the targets of "refit" and for errors."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor


class Backup:
    """Holds on the CPU, for each key, the values of the tensors that are about to change."""

    def __init__(self) -> None:
        self._saved: dict[Hashable, list[tuple[Tensor, Tensor]]] = {}

    def add(self, key: Hashable, tensors: Iterable[Tensor]) -> None:
        self._saved[key] = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]

    def restore_(self) -> None:
        for key in self._saved:
            self._restore_(key)

    @contextmanager
    def restored(self, keys: Iterable[Hashable]) -> Iterator[None]:
        """Give the tensors of these keys their old values, until the context ends."""
        present = Backup()
        for key in (key for key in keys if key in self._saved):
            present.add(key, (tensor for tensor, _ in self._saved[key]))
            self._restore_(key)
        yield
        present.restore_()

    def _restore_(self, key: Hashable) -> None:
        for tensor, saved in self._saved[key]:
            tensor.detach().copy_(saved)
