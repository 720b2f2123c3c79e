"""The ranks that hold copies of a model under DDP.

A process group alone says nothing of that, as one rank may be compressing a model of its own. So
it is learned from each DDP wrapper, as that takes its module.
"""

import functools
import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .collectives import Group, broadcast_, max_, sum_
from .sharding import is_sharded

_GROUPS: WeakKeyDictionary[nn.Module, Group] = WeakKeyDictionary()
REPLICATED_BUFFERS = "_buffers_in_step"  # the attribute that `mark_replicated` leaves


class Replicated(nn.Module):
    """Its buffers change alike on all replicas, so DDP need not send them before each call."""

    @property
    def replicated_buffers(self) -> tuple[str, ...]:
        """The names of the buffers that are equal on all ranks."""
        return tuple(self._buffers)

    def __init__(self) -> None:
        super().__init__()
        _watch_for_wrappers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _watch_for_wrappers()  # a spawned rank gets its model by pickle


def mark_replicated(module: nn.Module, names: Iterable[str]) -> None:
    """As `Replicated`, for some buffers of any module."""
    vars(module)[REPLICATED_BUFFERS] = tuple(names)
    _watch_for_wrappers()


@functools.cache
def _watch_for_wrappers() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: Any) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module":
        # All ranks start from the first one's buffers, as they do from its weights.
        for buffer in _join(parent, child):
            if not is_sharded(buffer) and not buffer.is_meta:
                broadcast_(buffer, [parent.process_group])


def wrappers_around(model: nn.Module) -> list[DistributedDataParallel]:
    """A module has no link to its parents, so they are sought among all objects not frozen."""
    if not dist.is_available() or not dist.is_initialized():
        return []
    wrappers = (o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel))
    return [w for w in wrappers if w is not model and any(m is model for m in w.modules())]


def join_wrappers(model: nn.Module) -> None:
    """For a model that was wrapped before it was compressed. Its ranks are equal already."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            _join(module, module.module)


def spare_buffers(wrapper: DistributedDataParallel, part: nn.Module) -> None:
    """Stops the wrapper sending those of a part, which itself goes on exchanging nothing."""
    _spare(wrapper, part, next(n for n, m in wrapper.module.named_modules() if m is part))


def _join(wrapper: DistributedDataParallel, model: nn.Module) -> list[Tensor]:
    for module in model.modules():
        if isinstance(module, Replicated) and module.replicated_buffers:
            _GROUPS[module] = wrapper.process_group
    return _spare(wrapper, model)


def _spare(wrapper: DistributedDataParallel, model: nn.Module, prefix: str = "") -> list[Tensor]:
    """Returns the buffers that the wrapper will now leave alone."""
    buffers: dict[str, Tensor] = {}
    for name, module in model.named_modules(prefix=prefix):
        if isinstance(module, Replicated) and module.replicated_buffers:
            buffers.update(module.named_buffers(name, recurse=False))
        for own in vars(module).get(REPLICATED_BUFFERS, ()):
            buffers[f"{name}.{own}" if name else own] = module.get_buffer(own)
    wrapper.parameters_to_ignore.update(buffers)
    return list(buffers.values())


def replica_groups(modules: Iterable[nn.Module]) -> tuple[Group, ...]:
    """The process groups of the DDP wrappers around any of `modules`."""
    if not _GROUPS or not dist.is_initialized():
        return ()
    return tuple(dict.fromkeys(_GROUPS[module] for module in modules if module in _GROUPS))


class Replicas:
    """Work that all replicas do together. If it fails on one, it raises on all, and none waits.

    With no `groups`, it is one process working alone.
    """

    def __init__(self, groups: Iterable[Group] = (), device: torch.device | str = "cpu") -> None:
        self._groups, self._device, self._has_failed = tuple(groups), device, False

    def __bool__(self) -> bool:
        return bool(self._groups)

    @property
    def is_first(self) -> bool:
        return not any(group.rank() for group in self._groups)

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if not self._has_failed:
                self._vote(failed=True)
            raise
        self.check()

    def check(self) -> None:
        """Comes before every exchange, and meets the vote of a rank that has given up."""
        if self._vote(failed=False):
            raise RuntimeError("Another rank has failed, and its error says why.")

    def sum_(self, tensor: Tensor) -> Tensor:
        self.check()
        return sum_(tensor, self._groups)

    def max_(self, tensor: Tensor) -> Tensor:
        self.check()
        return max_(tensor, self._groups)

    def broadcast_(self, tensors: Iterable[Tensor]) -> None:
        self.check()
        for tensor in tensors if self else ():
            broadcast_(tensor, self._groups)

    def any(self, flags: Iterable[bool]) -> list[bool]:
        """Whether each is true on some rank."""
        votes = torch.tensor(list(flags), dtype=torch.int32, device=self._device)
        return self.max_(votes).bool().tolist()

    def agree_on(self, number: int) -> bool:
        highest, lowest = self.max_(torch.tensor([number, -number], device=self._device)).tolist()
        return highest == -lowest

    def _vote(self, failed: bool) -> bool:
        if self:
            vote = torch.tensor([int(failed)], device=self._device)
            self._has_failed = bool(max_(vote, self._groups))
        return self._has_failed
