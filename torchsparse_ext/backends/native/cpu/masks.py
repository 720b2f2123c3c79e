"""Choosing masks, and applying them."""

import torch
from torch import Tensor

from ...errors import require_kernel_dtype
from ..extension import address, contiguous, cpu_kernels, dtype_code
from .outputs import empty


def topk_mask(scores: Tensor, k: int, absolute: bool, prefer: Tensor | None) -> Tensor:
    dtype, scores, prefer = dtype_code(scores.dtype), scores.contiguous(), contiguous(prefer)
    mask = empty(scores, scores.shape, torch.bool)
    cpu_kernels().topk_mask(
        address(scores), dtype, *scores.shape, k, absolute, address(prefer), address(mask),
        torch.get_num_threads(),
    )  # fmt: skip
    return mask


def apply_mask(x: Tensor, mask: Tensor, out: Tensor | None = None) -> Tensor:
    require_kernel_dtype(x.dtype)
    x, mask = x.contiguous(), mask.contiguous()
    out = empty(x, x.shape) if out is None else out
    cpu_kernels().apply_mask(
        address(x), x.itemsize, address(mask), x.numel(), address(out), torch.get_num_threads()
    )
    return out
