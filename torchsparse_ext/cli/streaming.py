"""Loads a checkpoint that is too large for memory into paged tensors, and runs it on a GPU."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..calibration.batch import version_of
from ..model.blocks import find_blocks
from ..utils.paging import add_mover, paged, paged_copy

_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"  # or Transformers reads all tensors ahead, in threads


def load_paged(cls: Any, config: Any, files: Sequence[Path], **options: Any) -> Any:
    """Call `from_pretrained`, and page each weight as soon as it has been read and converted."""

    def page_(_: nn.Module, __: str, parameter: nn.Parameter) -> None:
        if not parameter.is_meta:
            parameter.data = paged(parameter.data)

    unread = {key: _Unread(path, key) for path in files for key in _mapped(path)}
    with register_module_parameter_registration_hook(page_), _environment(_ONE_AT_A_TIME, "1"):
        return cls.from_pretrained(None, config=config, state_dict=unread, **options)


def stored_dtype(path: Path) -> torch.dtype:
    """Return the dtype of a file's first floats, for a config that names none."""
    return next((t.dtype for t in _mapped(path).values() if t.is_floating_point()), torch.float32)


@dataclass(frozen=True)
class _Unread:
    """A tensor in a file, which is read when it is indexed, as a safetensors slice is.

    The file is mapped anew for each, as the pages that were read stay for as long as a mapping.
    """

    path: Path
    key: str

    def __getitem__(self, index: Any) -> Tensor:
        if self.path.suffix != ".safetensors":
            return paged_copy(_mapped(self.path)[self.key][index])
        with safe_open(self.path, "pt") as file:
            return paged_copy(file.get_tensor(self.key)[index])


def _mapped(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    return torch.load(path, "cpu", weights_only=True, mmap=True)


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


class BlockMover:
    """Keeps on a device all that lies outside a paged model's blocks, and the one block in use."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._block: nn.Module | None = None
        self._moved: list[tuple[Tensor, Tensor, int]] = []  # with its paged values and its version
        blocks = [model.get_submodule(name) for name in find_blocks(model)]
        self._homes = {module: block for block in blocks for module in block.modules()}
        inside = {id(tensor) for block in blocks for tensor in _tensors_of(block)}
        for tensor in (tensor for tensor in _tensors_of(model) if id(tensor) not in inside):
            tensor.data = self._to_device(tensor.data)
        for block in blocks:
            block.register_forward_pre_hook(lambda block, _: self._move_in(block))
        add_mover(self)

    def __call__(self, layer: nn.Module | None) -> None:
        holder = getattr(layer, "lender", layer)  # a layer may borrow its parent's weight
        if holder is None or holder in self._homes:
            self._move_in(None if holder is None else self._homes[holder])

    def _move_in(self, block: nn.Module | None) -> None:
        """Put a block on the device, in place of the one that is there."""
        if block is self._block:
            return
        for tensor, home, version in self._moved:
            if version_of(tensor) != version:
                home.copy_(tensor.data)
            tensor.data = home
        self._block, self._moved = block, []
        for tensor in () if block is None else _tensors_of(block):
            self._moved.append((tensor, tensor.data, version_of(tensor)))
            tensor.data = self._to_device(tensor.data)

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device)


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
