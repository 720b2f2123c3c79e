"""The plain layout: floats row by row, for a weight too dense for any kernel to beat BLAS."""

import math
from functools import cached_property

import torch
from torch import Tensor

from ..matrix import Matrix
from .base import LAYOUTS, Arrays, KernelLayout, Workload

# The sparsity from which the sparse CPU kernel is faster; see docs/performance.md.
SPARSE_FROM = 0.5


@LAYOUTS.register
class Plain(KernelLayout):
    name = "plain"

    @classmethod
    def cost(cls, workload: Workload, to_beat: float) -> float:
        e = workload.matrix.encoding
        return math.inf if e.bits else (1 - SPARSE_FROM) * e.rows * e.cols + 0.5

    @cached_property
    def arrays(self) -> Arrays:
        return {"values": (self.encoding.dtype, (self.encoding.rows, self.encoding.cols))}

    def pack(self, matrix: Matrix) -> Tensor:
        data = matrix.values.new_zeros(self.offsets["end"], dtype=torch.uint8)
        self.view(data, "values").copy_(matrix.dense().values)
        return data

    def unpack(self, data: Tensor) -> Matrix:
        return Matrix(self.encoding, self.view(data, "values"))

    def decode(self, data: Tensor) -> Tensor:
        e = self.encoding  # every product calls this, so it takes as few torch calls as it can
        return data.view(e.dtype).as_strided((e.rows, e.cols), (e.cols, 1))
