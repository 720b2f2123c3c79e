"""Computes top-k masks, and applies masks."""

import torch
from torch import Tensor

from ...errors import require_kernel_dtype
from ..extension import call_kernel, contiguous, dtype_code
from .outputs import empty


def topk_mask(scores: Tensor, k: int, absolute: bool, prefer: Tensor | None) -> Tensor:
    dtype, scores, prefer = dtype_code(scores.dtype), scores.contiguous(), contiguous(prefer)
    mask = empty(scores, scores.shape, torch.bool)
    call_kernel("topk_mask", scores, dtype, *scores.shape, k, absolute, prefer, mask)
    return mask


def apply_mask(x: Tensor, mask: Tensor, out: Tensor | None = None) -> Tensor:
    require_kernel_dtype(x.dtype)
    out = empty(x, x.shape) if out is None else out
    call_kernel("apply_mask", x.contiguous(), x.itemsize, mask.contiguous(), x.numel(), out)
    return out
