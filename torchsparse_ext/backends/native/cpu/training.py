"""The three products of a masked layer's training step: sparse if that is faster, else BLAS."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ....formats.layouts.slices import SLICE_ROWS
from ...errors import require_kernel_dtype
from ..extension import dtype_code
from .mask_cache import MaskIndex, is_transposed, sparse_index
from .masks import apply_mask
from .outputs import empty
from .packed import call_on, linear


def masked_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
    if index := sparse_index(mask):
        return _sparse_matmul(index, x, weight, bias)
    if is_transposed(weight):  # mask it in memory order, and let BLAS transpose it
        return F.linear(x, apply_mask(weight.T, mask.T).T, bias)
    return F.linear(x, apply_mask(weight, mask), bias)


def masked_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    if index := sparse_index(mask):
        return _sparse_outer(index, grad, x)
    product = _dense_outer(grad, x)
    return apply_mask(product, mask, out=product)


def pruned_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
    index = sparse_index(mask)
    return _sparse_matmul(index, x, weight, bias) if index else F.linear(x, weight, bias)


def pruned_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    index = sparse_index(mask)
    return _sparse_outer(index, grad, x) if index else _dense_outer(grad, x)


def _sparse_matmul(index: MaskIndex, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype, transposed = dtype_code(weight.dtype), is_transposed(weight)
    weight = weight.T if transposed else weight.contiguous()
    data = empty(index.data, (index.layout.nbytes(index.steps),))
    call_on(index.layout, "gather_slices", index.data, weight, dtype, transposed, data)
    return linear(index.layout, data, x, bias)


def _sparse_outer(index: MaskIndex, grad: Tensor, x: Tensor) -> Tensor:
    dtype, grad, x = dtype_code(x.dtype), grad.contiguous(), x.contiguous()
    sums = empty(x, (index.steps * SLICE_ROWS,), torch.float32).zero_()
    out = empty(x, (grad.shape[1], x.shape[1]))
    call_on(index.layout, "slices_outer", index.data, grad, x, dtype, len(x), sums, out)
    return out


def _dense_outer(grad: Tensor, x: Tensor) -> Tensor:
    require_kernel_dtype(x.dtype)
    return torch.mm(grad.T, x, out=empty(x, (grad.shape[1], x.shape[1])))
