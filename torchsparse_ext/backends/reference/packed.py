"""Ops on a packed weight in any layout, by decoding it."""

import torch.nn.functional as F
from torch import Tensor

from ...formats import GridParams, KernelLayout, Matrix
from .fake_quantize import round_tokens


def pack(layout: KernelLayout, matrix: Matrix) -> Tensor:
    return layout.pack(matrix)


def packed_linear(layout: KernelLayout, data: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """[..., K] to [..., N], in the dtype of `x` and `bias`."""
    return F.linear(x, layout.unpack(data).decode().to(x.dtype), bias).contiguous()


def rounded_linear(
    layout: KernelLayout, data: Tensor, x: Tensor, bias: Tensor | None, rounding: GridParams
) -> Tensor:
    return packed_linear(layout, data, round_tokens(x, rounding), bias)


def packed_lookup(layout: KernelLayout, data: Tensor, indices: Tensor) -> Tensor:
    """The rows at the int64 `indices`, which are in range, as [len(indices), K]."""
    return layout.decode_rows(data, indices).contiguous()
