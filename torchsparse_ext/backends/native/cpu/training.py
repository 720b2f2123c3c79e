"""The three products of a masked layer's training step: sparse once that pays, else on BLAS."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ....formats.layouts.slices import SLICE_ROWS
from ...errors import require_kernel_dtype
from ..extension import address, cpu_kernels, dtype_code
from .mask_cache import Pattern, lies_transposed, sparse_pattern
from .masks import apply_mask
from .outputs import empty
from .packed import geometry, linear


def masked_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
    if pattern := sparse_pattern(mask):
        return _sparse_matmul(pattern, x, weight, bias)
    if lies_transposed(weight):  # mask it as it lies, and leave the transposition to BLAS
        return F.linear(x, apply_mask(weight.T, mask.T).T, bias)
    return F.linear(x, apply_mask(weight, mask), bias)


def masked_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    if pattern := sparse_pattern(mask):
        return _sparse_outer(pattern, grad, x)
    product = _dense_outer(grad, x)
    return apply_mask(product, mask, out=product)


def pruned_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
    pattern = sparse_pattern(mask)
    return _sparse_matmul(pattern, x, weight, bias) if pattern else F.linear(x, weight, bias)


def pruned_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    pattern = sparse_pattern(mask)
    return _sparse_outer(pattern, grad, x) if pattern else _dense_outer(grad, x)


def _sparse_matmul(pattern: Pattern, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype, transposed = dtype_code(weight.dtype), lies_transposed(weight)
    weight = weight.T if transposed else weight.contiguous()
    data = empty(pattern.data, (pattern.layout.nbytes(pattern.steps),))
    cpu_kernels().gather_slices(
        geometry(pattern.layout.key), address(pattern.data), address(weight), dtype, transposed,
        address(data), torch.get_num_threads(),
    )  # fmt: skip
    return linear(pattern.layout, data, x, bias)


def _sparse_outer(pattern: Pattern, grad: Tensor, x: Tensor) -> Tensor:
    dtype, grad, x = dtype_code(x.dtype), grad.contiguous(), x.contiguous()
    sums = empty(x, (pattern.steps * SLICE_ROWS,), torch.float32).zero_()
    out = empty(x, (grad.shape[1], x.shape[1]))
    cpu_kernels().slices_outer(
        geometry(pattern.layout.key), address(pattern.data), address(grad), address(x), dtype,
        len(x), address(sums), address(out), torch.get_num_threads(),
    )  # fmt: skip
    return out


def _dense_outer(grad: Tensor, x: Tensor) -> Tensor:
    require_kernel_dtype(x.dtype)
    return torch.mm(grad.T, x, out=empty(x, (grad.shape[1], x.shape[1])))
