"""Floats row by row, zeros included: for a weight too dense for any kernel to beat BLAS."""

from functools import cached_property

import torch
from torch import Tensor

from ..matrix import Matrix
from .base import Arrays, KernelLayout


class Plain(KernelLayout):
    name = "plain"

    @cached_property
    def arrays(self) -> Arrays:
        return {"values": (self.encoding.dtype, (self.encoding.rows, self.encoding.cols))}

    def pack(self, matrix: Matrix) -> Tensor:
        data = matrix.values.new_zeros(self.offsets["end"], dtype=torch.uint8)
        self.view(data, "values").copy_(matrix.dense().values)
        return data

    def unpack(self, data: Tensor) -> Matrix:
        return Matrix(self.encoding, self.view(data, "values"))
