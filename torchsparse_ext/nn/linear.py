"""Linear layers, and GPT-2's transposed one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import masked_matmul, packed_linear
from .kinds import CONV1D, LINEAR
from .packed import PackedLayer
from .projection import Projection
from .sparse import SparseLayer


class _SparseProduct(SparseLayer):
    bias: nn.Parameter

    def forward(self, input: Tensor) -> Tensor:
        input = self._prepared(input)
        if self.pruning is not None and self.only_masks and not input.is_nested:
            return masked_matmul(input, self.matrix(), self.pruning.mask, self.bias)
        return F.linear(input, self._transformed(), self.effective_bias())


class SparseLinear(_SparseProduct, nn.Linear):
    """An `nn.Linear` that prunes by magnitude and, given `bits`, fake-quantizes its weight."""

    kind, plain_class = LINEAR, nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        sparsity: float = 0.0,
        pattern: str = "unstructured",
        bits: int | None = None,
        group_size: int | None = 128,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._configure(sparsity=sparsity, pattern=pattern, bits=bits, group_size=group_size)


class SparseProjection(_SparseProduct, Projection):
    """An input projection of `nn.MultiheadAttention` in training."""

    kind, plain_class = LINEAR, Projection


class Conv1D(nn.Module):
    """The plain form of a `SparseConv1D` that was not made from transformers' own."""

    def __init__(self, nf: int, nx: int) -> None:
        super().__init__()
        self.nf, self.nx = nf, nx
        self.weight: Tensor = nn.Parameter(torch.empty(nx, nf))
        self.bias = nn.Parameter(torch.empty(nf))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight.T, self.bias)

    def extra_repr(self) -> str:
        return f"nf={self.nf}, nx={len(self.weight)}"


class SparseConv1D(_SparseProduct, Conv1D):
    """GPT-2's linear layer from `nx` inputs to `nf` outputs, whose weight is [inputs, outputs].

    Groups and patterns run along the inputs. `options` are those of `SparseLinear`.
    """

    kind, plain_class = CONV1D, Conv1D

    def __init__(self, nf: int, nx: int, **options: Any) -> None:
        super().__init__(nf, nx)
        self._configure(**options)


class PackedLinear(PackedLayer):
    """A linear layer (or Conv1D) that runs straight from its compressed weight."""

    kinds, kernel_op = (LINEAR, CONV1D), "linear"
    bias: nn.Parameter | None

    def forward(self, input: Tensor) -> Tensor:
        if self.activation_quantizer is not None:
            input = self.activation_quantizer(input)
        if (factors := self.row_factors) is None:
            return packed_linear(input, self.packed_weight, self.bias)
        product = packed_linear(input, self.packed_weight)
        output = (
            product * factors if self.bias is None else torch.addcmul(self.bias, product, factors)
        )
        return output.to(product.dtype)
