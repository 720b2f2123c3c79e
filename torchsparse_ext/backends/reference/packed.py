"""Ops on a packed weight in any layout, by decoding it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import GridParams, KernelLayout, Matrix
from .fake_quantize import round_tokens


def pack(layout: KernelLayout, matrix: Matrix) -> Tensor:
    return layout.pack(matrix)


def linear(layout: KernelLayout, data: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply x[..., K] by the decoded weight, in the dtype of `x` and `bias`."""
    weight = layout.decode(data)  # the fast path calls this, so it skips a needless `to`
    return F.linear(x, weight if weight.dtype is x.dtype else weight.to(x.dtype), bias).contiguous()


def rounded_linear(
    layout: KernelLayout, data: Tensor, x: Tensor, bias: Tensor | None, grid: GridParams
) -> Tensor:
    return linear(layout, data, round_tokens(x, grid), bias)


def expert_linear(
    layout: KernelLayout, data: Tensor, x: Tensor, chosen: Tensor, experts: int
) -> Tensor:
    """Multiply each row of x[M, K] by its `chosen` one of the weight's equal stacks of rows."""
    rows = torch.arange(layout.encoding.rows, device=x.device).view(experts, -1)[chosen]
    y = x.new_empty(rows.shape)
    for token, own in enumerate(rows):
        y[token] = F.linear(x[token], layout.decode_rows(data, own).to(x.dtype))
    return y


def lookup(layout: KernelLayout, data: Tensor, indices: Tensor) -> Tensor:
    """Return the rows at the int64 `indices`, which are in range, as [len(indices), K]."""
    return layout.decode_rows(data, indices).contiguous()
