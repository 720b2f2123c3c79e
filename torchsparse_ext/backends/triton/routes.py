"""Chooses how each product runs: in a kernel that skips tiles, in one that does not, or in cuBLAS.

A fused kernel saves a pass over the weight, and cuBLAS multiplies faster. The first matters with
few tokens and the second with many; the table says where they cross. If requested by name, this
backend runs its own kernels at every size.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...formats import Panels
from ...formats.layouts.panels import PANEL_HEIGHT
from ..dispatch import Planned, allows_tf32, requested
from ..errors import Unsupported, require_kernel_dtype
from . import cublas
from . import masked_matmul as matmul_kernel
from . import masked_outer as outer_kernel
from . import packed_linear as packed_kernel
from .configs import Config, lookup
from .live_share import live_share
from .operands import Operand

# Below this many multiply-adds, the extra launches of skipping tiles cost more than it saves.
# Fewer tokens than MEMORY_BOUND_TOKENS count as that many: reading the weight takes as long.
SKIPPING_FROM = 2**30
MEMORY_BOUND_TOKENS = 256


def choose(kernel: str, x: Tensor, mask: Tensor | None = None) -> Config | None:
    """Return the row of the table to run on x[..., K], or None for cuBLAS."""
    require_kernel_dtype(x.dtype)
    tokens, by_name = x.shape[:-1].numel(), requested() == "triton"
    if not by_name and x.dtype == torch.float32 and allows_tf32():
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


@Planned
def masked_matmul(
    x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None
) -> Callable[..., Tensor]:
    if config := choose("masked_matmul", x, mask):
        return matmul_kernel.plan(*map(Operand.of, (x, weight, mask)), bias is not None, config)
    return cublas.masked_matmul


def masked_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    if config := choose("masked_outer", x, mask):
        return outer_kernel.masked_outer(grad, x, mask, config)
    return cublas.masked_outer(grad, x, mask)


@Planned
def packed_linear(
    layout: Panels, data: Tensor, x: Tensor, bias: Tensor | None
) -> Callable[..., Tensor]:
    if config := choose("packed_linear", x):
        return packed_kernel.plan(layout, Operand.of(x), bias is not None, config)
    return cublas.packed_linear


def expert_linear(layout: Panels, data: Tensor, x: Tensor, chosen: Tensor, experts: int) -> Tensor:
    if (rows := layout.encoding.rows // experts) % PANEL_HEIGHT:
        raise Unsupported(f"an expert's {rows} rows do not fill whole panels of {PANEL_HEIGHT}.")
    (config,) = lookup("packed_linear", x.itemsize, 1, skipping=False)
    multiply = packed_kernel.plan(layout, Operand.of(x), False, config, experts)
    return multiply(layout, data, x, None, chosen.contiguous())
