"""Chooses how each product runs: in a kernel that skips tiles, in one that does not, or in cuBLAS.

A fused kernel saves a pass over the weight, and cuBLAS multiplies faster. The first matters with
few tokens and the second with many; the table says where they cross. If requested by name, this
backend runs its own kernels at every size.
"""

import torch
from torch import Tensor

from ...formats import Panels
from ..dispatch import requested
from ..errors import require_kernel_dtype
from . import cublas
from . import masked_matmul as matmul_kernel
from . import masked_outer as outer_kernel
from . import packed_linear as packed_kernel
from .configs import Config, lookup
from .live_share import live_share

# Below this many multiply-adds, the extra launches of skipping tiles cost more than it saves.
# Fewer tokens than MEMORY_BOUND_TOKENS count as that many: reading the weight takes as long.
SKIPPING_FROM = 2**30
MEMORY_BOUND_TOKENS = 256


def choose(kernel: str, x: Tensor, mask: Tensor | None = None) -> Config | None:
    """Return the row of the table to run, or None for cuBLAS."""
    require_kernel_dtype(x.dtype)
    tokens, by_name = len(x), requested() == "triton"
    if not by_name and x.dtype == torch.float32 and _allows_tf32():
        return None  # the kernels keep all of float32's bits, at a fraction of TF32's speed

    work = 0 if mask is None else mask.numel() * max(tokens, MEMORY_BOUND_TOKENS)
    if mask is not None and work >= (1 if by_name else SKIPPING_FROM):
        costs = {  # in units of the time that the product would take without skipping
            row: live_share(mask, (row.block_n, row.block_k)) / row.max_live
            for row in lookup(kernel, x.itemsize, tokens, skipping=True)
            if row.max_live
        }
        if costs and min(costs.values()) <= 1:
            return min(costs, key=costs.__getitem__)
    (row,) = lookup(kernel, x.itemsize, tokens, skipping=False)
    return row if by_name or row.automatic else None


def _allows_tf32() -> bool:
    flags = torch.backends.cuda.matmul
    # Where torch has the newer flag, reading the older one raises once the newer has been set.
    return flags.fp32_precision == "tf32" if hasattr(flags, "fp32_precision") else flags.allow_tf32


def masked_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
    if config := choose("masked_matmul", x, mask):
        return matmul_kernel.masked_matmul(x, weight, mask, bias, config)
    return cublas.masked_matmul(x, weight, mask, bias)


def masked_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    if config := choose("masked_outer", x, mask):
        return outer_kernel.masked_outer(grad, x, mask, config)
    return cublas.masked_outer(grad, x, mask)


def packed_linear(layout: Panels, data: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.reshape(-1, layout.encoding.cols)
    if config := choose("packed_linear", rows):
        y = packed_kernel.packed_linear(layout, data, rows, bias, config)
    else:
        y = cublas.packed_linear(layout, data, rows, bias)
    return y.view(*x.shape[:-1], layout.encoding.rows)
