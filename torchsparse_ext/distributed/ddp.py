"""Learns which ranks hold copies of a model under DDP, and keeps DDP from sending its masks.

A process group alone does not show that a model is replicated: one rank may be compressing a model
of its own. Only a DDP wrapper does, but a module has no link to its parents, and DDP tells it
nothing. So a wrapper is noticed in one of three ways:

- It is made after compression: `_on_registration` sees it take its module.
- It is part of the model given to `compress`: `join_wrappers`.
- It was already around that model: `watch_for_outer_wrapper` waits for its forward pass.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ..utils.errors import warn
from .collectives import Group, broadcast_, max_, sum_
from .sharding import is_sharded
from .torch_internals import check_ddp, running_ddp

REPLICATED_BUFFERS = "_buffers_in_step"  # set by `mark_replicated`; pickled models hold this name

# These are kept off the modules, since a copy of a module is not inside the original's wrapper.
_GROUPS: WeakKeyDictionary[nn.Module, Group] = WeakKeyDictionary()
_WATCHED: WeakKeyDictionary[nn.Module, tuple[str, list[RemovableHandle]]] = WeakKeyDictionary()


class Replicated(nn.Module):
    """A module whose buffers change identically on all ranks, so DDP need not broadcast them."""

    has_replicated_buffers = True  # false in a subclass whose ranks each keep their own

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Under a process group, also start to listen for new DDP wrappers.

        DDP lists the parameters of its module, and so calls this, before it registers that module.
        That holds however long before `init_process_group` the model was compressed or unpickled.
        """
        if not torch.compiler.is_compiling() and _has_process_group():
            _listen_for_wrappers()
        return super().named_modules(*args, **kwargs)


def mark_replicated(module: nn.Module, names: Iterable[str]) -> None:
    """Declare some buffers of any module to be equal on all ranks, like those of `Replicated`."""
    vars(module)[REPLICATED_BUFFERS] = tuple(names)


def replica_groups(modules: Iterable[nn.Module]) -> tuple[Group, ...]:
    """Return the process groups of the DDP wrappers around any of `modules`."""
    if not _GROUPS or not dist.is_initialized():
        return ()
    return tuple(dict.fromkeys(_GROUPS[module] for module in modules if module in _GROUPS))


def join_wrappers(model: nn.Module) -> None:
    """Take note of the DDP wrappers within `model`, whose ranks have equal weights already."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            _join(module, module.module)


def watch_for_outer_wrapper(model: nn.Module, warning: str) -> list[RemovableHandle]:
    """Watch for a forward pass through a DDP wrapper that is already around `model`.

    That pass gives the `warning`. If that is empty, it stops the wrapper from broadcasting the
    model's masks. Return the forward hooks that watch. Wrapping the model anew removes them.
    """
    if not _has_process_group():
        return []
    check_ddp()
    # torch.compile then calls it while tracing, and leaves it out of the graph.
    torch.compiler.assume_constant_result(_check_running_wrapper)
    # The first compressed layer stands in for a model that is never called, like a ModuleList.
    layers = (m for m in model.modules() if any(isinstance(c, Replicated) for c in m.children()))
    hooks = [m.register_forward_pre_hook(_before_forward) for m in {model, next(layers, model)}]
    _WATCHED[model] = warning, hooks
    return hooks


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@functools.cache
def _listen_for_wrappers() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: Any) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module":
        # All ranks start from the first rank's buffers, as they do from its weights.
        for buffer in _join(parent, child):
            if not is_sharded(buffer) and not buffer.is_meta:
                broadcast_(buffer, [parent.process_group])


def _before_forward(module: nn.Module, args: Any) -> None:
    # A pickled model may name this hook. The check takes no arguments, for torch.compile's sake.
    _check_running_wrapper()


def _check_running_wrapper() -> None:
    if _WATCHED and (wrapper := running_ddp()) is not None:
        for name, module in wrapper.module.named_modules():
            # No group is noted: one rank may work on `wrapper.module` alone, and must never wait.
            warning, _ = _WATCHED.pop(module, (None, ()))
            if warning == "":
                _ignore_buffers(wrapper, module, name)
            elif warning:
                warn(warning)


def _join(wrapper: DistributedDataParallel, model: nn.Module) -> list[Tensor]:
    """Note the wrapper's group for the modules of `model`, and return their replicated buffers."""
    for module in model.modules():
        for hook in _WATCHED.pop(module, (None, ()))[1]:
            hook.remove()
        if isinstance(module, Replicated) and module.has_replicated_buffers:
            _GROUPS[module] = wrapper.process_group
    return _ignore_buffers(wrapper, model, "")


def _ignore_buffers(wrapper: DistributedDataParallel, model: nn.Module, at: str) -> list[Tensor]:
    """Stop the wrapper from broadcasting the replicated buffers of its submodule named `at`."""
    buffers: dict[str, Tensor] = {}
    for name, module in model.named_modules(prefix=at):
        if isinstance(module, Replicated) and module.has_replicated_buffers:
            buffers.update(module.named_buffers(name, recurse=False))
        for own in vars(module).get(REPLICATED_BUFFERS, ()):
            buffers[f"{name}.{own}" if name else own] = module.get_buffer(own)
    wrapper.parameters_to_ignore.update(buffers)
    return list(buffers.values())


class Replicas:
    """The ranks that do some work together. An error on one is raised on all, so none hangs.

    With no `groups`, this is one process working alone, and nothing is exchanged.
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
        """Run the enclosed code on all ranks, and raise on all if it raises on any."""
        try:
            yield
        except Exception:
            if not self._has_failed:
                self._vote(failed=True)
            raise
        self.check()

    def check(self) -> None:
        """Raise if another rank has failed. Every collective inside `together` must follow this."""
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
        """Return, for each flag, whether it is true on any rank."""
        votes = torch.tensor(list(flags), dtype=torch.int32, device=self._device)
        return self.max_(votes).bool().tolist()

    def agree_on(self, number: int) -> bool:
        """Return whether all ranks have the same number."""
        highest, lowest = self.max_(torch.tensor([number, -number], device=self._device)).tolist()
        return highest == -lowest

    def _vote(self, failed: bool) -> bool:
        """Tell the other ranks whether this one has failed, and return whether any has."""
        if self:
            vote = torch.tensor([int(failed)], device=self._device)
            self._has_failed = bool(max_(vote, self._groups))
        return self._has_failed
