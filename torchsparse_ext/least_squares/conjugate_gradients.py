"""Least squares over the weights that a mask keeps."""

import torch
from torch import Tensor

_STEPS = 5


def refine_(weight: Tensor, gram: Tensor, rhs: Tensor, mask: Tensor) -> Tensor:
    """Run conjugate gradients on `weight @ gram = rhs` within `mask`, for all rows at once."""
    residual = torch.addmm(rhs, weight, gram, alpha=-1).mul_(mask)
    direction, size = residual.clone(), _dot(residual, residual)
    for _ in range(_STEPS):
        image = (direction @ gram).mul_(mask)
        step = size / _dot(direction, image).clamp_(min=1e-30)
        weight.addcmul_(direction, step)
        residual.addcmul_(image, step, value=-1)
        previous, size = size, _dot(residual, residual)
        direction.mul_(size / previous.clamp(min=1e-30)).add_(residual)
    return weight


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a, b)[:, None]
