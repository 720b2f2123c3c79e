"""The base class of kernel layouts, and their registry."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ...utils.errors import located
from ...utils.registry import Registry
from ..bits import ceil_div
from ..matrix import Encoding, Matrix, dtype_name

Arrays = dict[str, tuple[torch.dtype, tuple[int, ...]]]
# Calls the CPU kernel of that name with a layout's struct, the other arguments and the threads.
CallKernel = Callable[..., Any]

# Arrays start on a cache line, and a vector load may run this far past the end of a buffer.
ALIGNMENT = 64

# Raise this with any change to what a buffer holds. An exported program keeps its buffers and their
# keys, and must be refused by kernels that would read them differently.
REVISION = "r1"


class Workload(NamedTuple):
    """What a layout is chosen for."""

    matrix: Matrix
    nonzeros: int
    rounds_input: bool  # whether the layer quantizes its activations
    has_byte_products: bool  # whether the processor has VNNI or Arm's dot product


@dataclass(frozen=True)
class KernelLayout(ABC):
    """Describes how a weight is held in one contiguous uint8 buffer.

    It holds no tensors, so its `key` can stand for it in an op. A new layout has a `name`, `cost`,
    `pack` and `unpack`, and is decorated with `@LAYOUTS.register`. Its products then decode the
    weight on every call, unless it has `cpu_kernels` or defines a method

        def linear(self, data, x, bias) -> Tensor

    that returns `F.linear(x, weight, bias)` as a new tensor of x's dtype. The arguments have been
    checked, and it needs no gradient.
    """

    name: ClassVar[str]
    linear: ClassVar[Callable[..., Tensor] | None] = None
    # Names in the extension: the "struct" that holds `struct_fields`, and the kernels "linear",
    # "lookup" and optionally "integer_linear". A subclass may lay its bytes out differently, so it
    # never inherits these.
    cpu_kernels: ClassVar[dict[str, str]]

    encoding: Encoding

    def __init_subclass__(cls) -> None:
        cls.cpu_kernels = vars(cls).get("cpu_kernels", {})

    def __post_init__(self) -> None:
        with located("a packed weight"):  # or its key would name the class that it inherits from
            LAYOUTS.check_registered(self)

    @classmethod
    @abstractmethod
    def cost(cls, workload: Workload, to_beat: float) -> float:
        """Estimate the time of a product, or return infinity where this layout does not apply.

        The unit is the time of one non-zero in `Slices`, and the lowest cost is chosen. `to_beat`
        is the lowest so far, so a layout that cannot reach it may skip a slow estimate.
        """

    @abstractmethod
    def pack(self, matrix: Matrix) -> Tensor:
        """Return the buffer of a dense or sparse `matrix`, on its device."""

    @abstractmethod
    def unpack(self, data: Tensor) -> Matrix:
        """Return the buffer's weight as a dense matrix, which may share memory with `data`."""

    def decode(self, data: Tensor) -> Tensor:
        return self.unpack(data).decode()

    def decode_rows(self, data: Tensor, indices: Tensor) -> Tensor:
        return self.decode(data)[indices]

    def pack_natively(self, matrix: Matrix, call: CallKernel) -> Tensor:
        """Return the same bytes as `pack`. A layout with a CPU kernel for that overrides this."""
        return self.pack(matrix)

    def struct_fields(self) -> dict[str, int]:
        """Return the C++ struct's fields after the encoding: here, where each array starts."""
        return {name: self.offsets[name] for name in self.arrays}

    @cached_property
    def arrays(self) -> Arrays:
        """The dtype and shape of each array at the start of the buffer, in order, for `view`."""
        return {}

    @cached_property
    def key(self) -> str:
        """The string from which `parse_layout` rebuilds this layout."""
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
        """Describe the scales and zero points; either is empty where the encoding has none."""
        return {
            "scales": (torch.bfloat16, shape if self.encoding.bits else (0,)),
            "zero_points": (torch.uint8, shape if self.encoding.zero_code is None else (0,)),
        }


LAYOUTS: Registry[KernelLayout] = Registry("layout", KernelLayout)


def group_parameters(matrix: Matrix) -> dict[str, Tensor]:
    """Return a matrix's scales and zero points, where it has them, by their arrays' names."""
    named = {"scales": matrix.scales, "zero_points": matrix.zero_points}
    return {name: tensor for name, tensor in named.items() if tensor is not None}
