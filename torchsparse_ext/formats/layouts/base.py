"""What every kernel layout shares: its arrays lie end to end in one uint8 buffer."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from ..bits import ceil_div
from ..matrix import Encoding, Matrix, dtype_name

Arrays = dict[str, tuple[torch.dtype, tuple[int, ...]]]

# Arrays start on a cache line, and a vector load may run this far past the end of a buffer.
ALIGNMENT = 64

# Raise this with any change to what a buffer holds. An exported program keeps its buffers and their
# keys, and must be refused by kernels that would read them differently.
REVISION = "r1"


@dataclass(frozen=True)
class KernelLayout(ABC):
    """The geometry of a buffer. It holds no tensors, so a string can stand for it in an op."""

    name: ClassVar[str]
    encoding: Encoding

    @property
    @abstractmethod
    def arrays(self) -> Arrays:
        """The dtype and shape of each array, in order."""

    @abstractmethod
    def pack(self, matrix: Matrix) -> Tensor: ...

    @abstractmethod
    def unpack(self, data: Tensor) -> Matrix:
        """A dense matrix, which may share memory with `data`."""

    def decode_rows(self, data: Tensor, indices: Tensor) -> Tensor:
        return self.unpack(data).decode()[indices]

    @cached_property
    def key(self) -> str:
        """What `parse_layout` reads."""
        e = self.encoding
        fields = (e.rows, e.cols, dtype_name(e.dtype), e.bits or 0, e.group_size, int(e.symmetric))
        return " ".join(map(str, (self.name, *fields, REVISION)))

    @cached_property
    def offsets(self) -> dict[str, int]:
        """The byte at which each array starts, and under "end" the first one after them."""
        offsets, position = {}, 0
        for name, (dtype, shape) in self.arrays.items():
            offsets[name] = position
            position += ceil_div(math.prod(shape) * dtype.itemsize, ALIGNMENT) * ALIGNMENT
        return offsets | {"end": position}

    def view(self, data: Tensor, name: str) -> Tensor:
        dtype, shape = self.arrays[name]
        start = self.offsets[name]
        return data[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def _group_arrays(self, *shape: int) -> Arrays:
        """The scales and zero points, either of which is empty where the encoding has none."""
        return {
            "scales": (torch.bfloat16, shape if self.encoding.bits else (0,)),
            "zero_points": (torch.uint8, shape if self.encoding.zero_code is None else (0,)),
        }


def group_parameters(matrix: Matrix) -> dict[str, Tensor]:
    """A matrix's scales and zero points, where it has them, by the names of their arrays."""
    named = {"scales": matrix.scales, "zero_points": matrix.zero_points}
    return {name: tensor for name, tensor in named.items() if tensor is not None}
