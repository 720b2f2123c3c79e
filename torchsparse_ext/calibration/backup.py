"""The model as it was before calibration: what "refit" aims at, and what an error goes back to."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor


class Backup:
    """Copies, on the CPU, of the tensors that each of some owners is about to change."""

    def __init__(self) -> None:
        self._saved: dict[Hashable, list[tuple[Tensor, Tensor]]] = {}

    def add(self, owner: Hashable, tensors: Iterable[Tensor]) -> None:
        self._saved[owner] = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]

    def restore_(self) -> None:
        for owner in self._saved:
            self._restore_(owner)

    @contextmanager
    def restored(self, owners: Iterable[Hashable]) -> Iterator[None]:
        """For a while, these have their old values."""
        present = Backup()
        for owner in (owner for owner in owners if owner in self._saved):
            present.add(owner, (tensor for tensor, _ in self._saved[owner]))
            self._restore_(owner)
        yield
        present.restore_()

    def _restore_(self, owner: Hashable) -> None:
        for tensor, saved in self._saved[owner]:
            tensor.detach().copy_(saved)
