"""What a kernel's plan depends on in a tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

from .launch import ALIGNMENT


class Operand(NamedTuple):
    """A tensor without its values. Plans are cached by these, so they keep no memory alive."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "Operand":
        return Operand(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    @property
    def rows(self) -> int:
        """The size of all dimensions but the last, together."""
        return self.shape[:-1].numel()

    @property
    def matrix_strides(self) -> tuple[int, ...]:
        """The strides as [rows, cols], for a tensor that is a matrix or else contiguous."""
        return self.strides if len(self.shape) == 2 else (self.shape[-1], 1)

    def has_wide_loads(self, or_transposed: bool = False) -> bool:
        """Return whether its rows, or perhaps its columns, can be loaded 16 bytes at a time."""
        down, across = self.matrix_strides
        if across == 1 and not (down % ALIGNMENT or self.shape[-1] % ALIGNMENT):
            return True
        return or_transposed and down == 1 and not (across % ALIGNMENT or self.rows % ALIGNMENT)
