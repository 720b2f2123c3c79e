"""Keeps large tensors in temporary files, so that a model need not fit in memory.

A paged tensor is an ordinary CPU tensor whose memory is a shared mapping of a file. Any code can
read and write it, and computes just what it would in memory. The system may drop its pages whenever
memory is short, and a thread drops them long before that. So the process holds little more than the
layer that it is working on.

Code that makes something for every layer, and keeps it, passes it through `paged`.
"""

import ctypes
import mmap
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from weakref import WeakSet

import torch
from torch import Tensor, nn

from .memory import release_freed_memory

_MIN_NBYTES = 1 << 18  # a smaller tensor is not worth a file
_GROWTH_NBYTES = 1 << 27  # how far the process may grow before it gives back what it can
_PIECE_VALUES = 1 << 21  # that are converted and written at once
_INTERVAL_SECONDS = 0.004  # in which one core reads about that much

_ACTIVE: ContextVar["Pager | None"] = ContextVar("pager", default=None)


class Pager:
    """Makes paged tensors in `folder`. Each file is unlinked at once, and ends with its tensor."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.RLock()
        self._storages: WeakSet[torch.UntypedStorage] = WeakSet()
        self.movers: WeakSet[Callable[[nn.Module | None], None]] = WeakSet()  # see `will_use`

    def page(self, tensor: Tensor) -> Tensor:
        """Return a paged copy of a large tensor, and a small or paged one as it is."""
        return (
            self.copy(tensor, tensor.dtype)
            if _is_large(tensor) and not self.holds(tensor)
            else tensor
        )

    def copy(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a paged copy in `dtype`, which is never in memory whole."""
        # The strides stay, since they decide which kernel multiplies it, and so how that rounds.
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        values = tensor.detach().permute(order)
        descriptor, path = tempfile.mkstemp(dir=self._folder)
        try:
            with open(descriptor, "wb") as file:  # written, since a full disk would crash a mapping
                for piece in values.contiguous().view(-1).split(_PIECE_VALUES):
                    file.write(piece.to("cpu", dtype).view(torch.uint8).numpy().data)
            mapped = torch.from_file(path, shared=True, size=values.numel(), dtype=dtype)
        except OSError as error:
            raise OSError(
                f"{self._folder}: cannot hold the model's temporary files ({error.strerror}); "
                "it needs up to four times the checkpoint's size."
            ) from None
        finally:
            with suppress(PermissionError):  # Windows keeps a mapped file
                os.unlink(path)
        with self._lock:
            self._storages.add(mapped.untyped_storage())
        return mapped.view(values.shape).permute([order.index(d) for d in range(len(order))])

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._storages

    def release_memory(self) -> None:
        """Give back the pages of all paged tensors, and those that the allocator keeps unused."""
        madvise = ctypes.PyDLL(None).madvise  # PyDLL keeps the GIL, which is slow to get back
        madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        with self._lock:
            for storage in list(self._storages):
                madvise(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)
            release_freed_memory()

    def release_memory_until(self, done: threading.Event) -> None:
        floor = _resident_nbytes()
        while not done.wait(_INTERVAL_SECONDS):
            floor = min(floor, resident := _resident_nbytes())
            if resident > floor + _GROWTH_NBYTES:
                self.release_memory()
                floor = _resident_nbytes()


@contextmanager
def paging(folder: Path) -> Iterator[Pager]:
    """Make `paged` use files in `folder`, and page what autograd saves for a backward pass."""
    pager, done = Pager(folder), threading.Event()
    thread = threading.Thread(target=pager.release_memory_until, args=(done,), daemon=True)
    token = _ACTIVE.set(pager)
    if sys.platform == "linux":  # elsewhere, it is left to the system
        thread.start()
    try:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: (pager.page(tensor.detach()), tensor.device),
            lambda saved: saved[0].to(saved[1]),
        ):
            yield pager
    finally:
        _ACTIVE.reset(token)
        done.set()
        if thread.is_alive():
            thread.join()


@contextmanager
def resident() -> Iterator[None]:
    """Let paged tensors stay in memory for a while, and make no more, so that work can be timed."""
    if (pager := _ACTIVE.get()) is None:
        yield
        return
    token = _ACTIVE.set(None)
    try:
        with pager._lock:
            yield
    finally:
        _ACTIVE.reset(token)


def is_paging() -> bool:
    return _ACTIVE.get() is not None


def paged(tensor: Tensor) -> Tensor:
    """Return a paged copy of a large CPU tensor inside `paging`, and otherwise the tensor."""
    pager = _ACTIVE.get()
    return tensor if pager is None or not tensor.is_cpu else pager.page(tensor)


def paged_copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a copy on the CPU, which is paged if it is large and this is inside `paging`."""
    if (pager := _ACTIVE.get()) is not None and _is_large(tensor):
        return pager.copy(tensor, dtype or tensor.dtype)
    return tensor.to("cpu", dtype, copy=True)


def page_module_(module: nn.Module) -> None:
    """Page a module's parameters and buffers, if inside `paging`."""
    for tensor in (*module.parameters(), *module.buffers()) if is_paging() else ():
        tensor.data = paged(tensor.data)


def add_mover(mover: Callable[[nn.Module | None], None]) -> None:
    """Have `will_use` call `mover`, for as long as it exists."""
    if (pager := _ACTIVE.get()) is not None:
        pager.movers.add(mover)


def will_use(layer: nn.Module | None) -> None:
    """Announce work on a layer's weight outside `forward`, so that it can be moved to a GPU.

    None announces work on all layers, for which they must all be back in their files.
    """
    for mover in list(pager.movers) if (pager := _ACTIVE.get()) else ():
        mover(layer)


def _is_large(tensor: Tensor) -> bool:
    return tensor.nbytes >= _MIN_NBYTES and not tensor.is_meta


def _resident_nbytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
