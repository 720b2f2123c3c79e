"""`Matrix`: a compressed weight as ordinary tensors of codes and scales, or of floats."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from .bits import ceil_div, count_bits, pack_bits, unpack_bits

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

# Kernels number the columns of a weight, and count within a group, in 32 bits.
MAX_SIDE = 1 << 30


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast to `dtype`, clamping: with a scale that was rounded up, the top code can overflow."""
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def scale_rows(rows: Tensor, factors: Tensor | None) -> Tensor:
    """Multiply each vector along the last dimension by its factor, keeping the dtype."""
    return rows if factors is None else (rows * factors.unsqueeze(-1)).to(rows.dtype)


def select(values: Tensor, present: Tensor) -> Tensor:
    """Run `masked_select` on a few rows at a time, as on the CPU it takes 16 bytes an element."""
    rows = ceil_div(1 << 22, values.shape[1]) if values.is_cpu else len(values)
    return torch.cat(list(map(torch.masked_select, values.split(rows), present.split(rows))))


@dataclass(frozen=True)
class Encoding:
    """What the numbers of a [rows, cols] weight mean.

    With `bits`, weight = (code - zero point) * scale, for groups of `group_size` along each row.
    Without, they are floats of `dtype`, and `group_size` is `cols`.
    """

    rows: int
    cols: int
    dtype: torch.dtype
    bits: int | None
    group_size: int
    symmetric: bool = True

    @property
    def groups(self) -> int:
        return ceil_div(self.cols, self.group_size)

    @property
    def code_bits(self) -> int:
        """The bits that a kernel layout stores for each code; 0 for floats."""
        return 0 if self.bits is None else 4 if self.bits <= 4 else 8

    @property
    def zero_code(self) -> int | None:
        """The zero point that all groups share, if they do. Binary weights use ternary codes."""
        if self.bits is None:
            return 0
        return 1 << max(self.bits, 2) - 1 if self.symmetric else None


class GridParams(NamedTuple):
    """The default grid's parameters, for a kernel. Only activations may have a fixed range."""

    bits: int
    symmetric: bool
    scale: float = 0.0  # of a fixed range, a bfloat16 value; 0 where each group has its own
    zero_point: int = 0  # of a fixed range: the code of level 0


@dataclass(frozen=True)
class Matrix:
    """A compressed weight as contiguous tensors. Grids, files and layouts all convert through it.

    `values` holds uint8 codes or floats: [rows, cols], or with a `bitmask` (uint8 [rows,
    ceil(cols / 8)]) one for each set bit, row by row. `scales` (bfloat16) and `zero_points` (uint8)
    are [rows, groups]. `row_factors` (float32 [rows]) multiply the decoded rows, for a grid whose
    scales need more precision than bfloat16 has.
    """

    encoding: Encoding
    values: Tensor
    scales: Tensor | None = None
    zero_points: Tensor | None = None
    bitmask: Tensor | None = None
    row_factors: Tensor | None = None

    @staticmethod
    def of_floats(weight: Tensor) -> "Matrix":
        rows, cols = weight.shape
        return Matrix(Encoding(rows, cols, weight.dtype, None, cols), weight.contiguous())

    @staticmethod
    def of_zeros(e: Encoding) -> "Matrix":
        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device="cpu")

        bitmask = zeros(torch.uint8, e.rows, ceil_div(e.cols, 8))
        if e.bits is None:
            return Matrix(e, zeros(e.dtype, 0), bitmask=bitmask)
        scales = zeros(torch.bfloat16, e.rows, e.groups)
        zero_points = None if e.symmetric else zeros(torch.uint8, e.rows, e.groups)
        return Matrix(e, zeros(torch.uint8, 0), scales, zero_points, bitmask)

    def count_nonzero(self) -> int:
        """Count the non-zero weights. A sparse matrix counts every value that it stores."""
        if self.bitmask is not None:
            return count_bits(self.bitmask)
        return int(torch.count_nonzero(self.values != self.zero_values()))

    def sparse(self) -> "Matrix":
        if self.bitmask is not None:
            return self
        present = self.values != self.zero_values()
        bitmask = pack_bits(present.view(torch.uint8), 1)
        return replace(self, values=select(self.values, present), bitmask=bitmask)

    def block_bitmask(self, height: int) -> Tensor:
        """Return the bitmask with each `height` rows merged into one, by a bitwise or."""
        bitmask = self.bitmask
        if bitmask is None:
            bitmask = pack_bits((self.values != self.zero_values()).view(torch.uint8), 1)
        return reduce(torch.bitwise_or, bitmask.unflatten(0, (-1, height)).unbind(1))

    def dense(self) -> "Matrix":
        if self.bitmask is None:
            return self
        present = self.present()
        values = self.values.new_empty(present.shape).copy_(self.zero_values())
        return replace(self, values=values.masked_scatter_(present, self.values), bitmask=None)

    def present(self) -> Tensor:
        """Return the bitmask of a sparse matrix as bool [rows, cols]."""
        assert self.bitmask is not None
        return unpack_bits(self.bitmask, 1, self.encoding.cols).view(torch.bool)

    def decode(self) -> Tensor:
        """Return the weight as floats. For a dense float matrix that is `values`, not a copy."""
        weight = self.dense().values
        if self.scales is not None:
            levels = weight.float() - self.zero_values()
            weight = saturate(levels * self.per_column(self.scales), self.encoding.dtype)
        return scale_rows(weight, self.row_factors)

    def convert(self, dtype: torch.dtype, device: torch.device) -> "Matrix":
        values = self.values.to(device, dtype if self.scales is None else torch.uint8)
        others = (self.scales, self.zero_points, self.bitmask, self.row_factors)
        moved = (None if tensor is None else tensor.to(device) for tensor in others)
        return Matrix(replace(self.encoding, dtype=dtype), values, *moved)

    def zero_values(self) -> Tensor:
        """Return the value that means zero, broadcastable to [rows, cols]."""
        if self.zero_points is not None:
            return self.per_column(self.zero_points)
        return self.values.new_full((), self.encoding.zero_code or 0)

    def per_column(self, per_group: Tensor) -> Tensor:
        """Expand a [rows, groups] tensor to [rows, cols]."""
        repeated = per_group.unsqueeze(2).expand(-1, -1, self.encoding.group_size)
        return repeated.flatten(1)[:, : self.encoding.cols]
