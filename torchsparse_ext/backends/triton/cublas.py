"""Products with many tokens: Triton masks or decodes the weight, and cuBLAS multiplies."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import Panels
from .apply_mask import apply_mask
from .packed_lookup import packed_lookup


def masked_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
    if weight.T.is_contiguous():  # mask it in memory order, and let cuBLAS transpose it
        return F.linear(x, apply_mask(weight.T, mask.T).T, bias)
    return F.linear(x, apply_mask(weight, mask), bias)


def masked_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    product = torch.mm(grad.T, x, out=x.new_empty(mask.shape))
    return apply_mask(product, mask, out=product)


def packed_linear(layout: Panels, data: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, packed_lookup(layout, data, None).to(x.dtype), bias).contiguous()
