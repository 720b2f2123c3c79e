"""Products with a masked weight. A pruned weight counts as exactly zero, even if it is NaN."""

import torch
import torch.nn.functional as F
from torch import Tensor


def apply_mask(x: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, x, 0).contiguous()


def masked_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply x[M, K] by a masked [N, K]. On transposed views it gives the input gradient."""
    return F.linear(x, torch.where(mask, weight, 0), bias)


def measure_mask(mask: Tensor) -> None:
    """Do nothing: these products are the same for every mask."""


def masked_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    """Return the masked weight gradient [N, K], from grad[M, N] and x[M, K]."""
    return apply_mask(grad.T @ x, mask)


def pruned_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `masked_matmul` for a weight that is zero outside the mask already."""
    return F.linear(x, weight, bias)


def pruned_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    """Compute `masked_outer` for a caller that ignores the values outside the mask."""
    return grad.T @ x
