"""Products with a masked weight. What the mask drops is exactly zero, even if it is NaN."""

import torch
import torch.nn.functional as F
from torch import Tensor


def apply_mask(x: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, x, 0).contiguous()


def masked_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
    """[M, K] by [N, K] to [M, N]. The input gradient is this again, on transposed views."""
    return F.linear(x, torch.where(mask, weight, 0), bias)


def masked_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    """The weight gradient: [M, N] and [M, K] to [N, K]."""
    return apply_mask(grad.T @ x, mask)


def pruned_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
    """`masked_matmul` for a weight that is zero outside the mask already."""
    return F.linear(x, weight, bias)


def pruned_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    """`masked_outer` for a caller that ignores what lies outside the mask."""
    return grad.T @ x
