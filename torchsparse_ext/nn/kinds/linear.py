"""Linear layers, and GPT-2's transposed one."""

import functools
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops._masked_matmul import masked_matmul, pruned_matmul
from ...ops._packed_linear import packed_linear, try_rounded_linear
from ...quantization import InputGrid
from .. import sharded
from ..kind import CONV1D, LINEAR, bias_of
from ..packed import PackedLayer
from ..projection import Projection
from ..sparse import SparseLayer

Self = TypeVar("Self", bound="SparseConv1D")


class _SparseProduct(SparseLayer):
    bias: nn.Parameter

    def forward(self, input: Tensor) -> Tensor:
        if self.is_sharded:
            weight = self.kind.to_matrix(sharded.used_weight(self))
            return F.linear(sharded.prepared(self, input), weight, self.effective_bias())
        input = self._prepared(input)
        pruning = self.pruning
        if pruning is None or not pruning.enabled or input.is_nested:
            return F.linear(input, self._transformed(), self.effective_bias())
        if self.only_masks:
            return masked_matmul(input, self.matrix(), pruning.mask, self.bias)
        weight, bias = self._transformed(), self.effective_bias()
        return pruned_matmul(input, weight, pruning.mask, bias, self.needs_dense_gradient)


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

    @classmethod
    def convert_(cls: type[Self], layer: nn.Module) -> Self:
        """One of transformers' stays an instance of its class, by which PEFT knows it."""
        if not isinstance(layer, SparseLayer):
            base = next(base for base in type(layer).__mro__ if base.__name__ == "Conv1D")
            super().convert_(layer)
            if not isinstance(layer, base):
                layer.__class__ = _joint_class(cast(type, cls), base)
        return cast(Self, layer)


@functools.cache
def _joint_class(ours: type, theirs: type) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_joint, (ours, theirs), self.__getstate__()  # pickle cannot find it by name

    members = {"__module__": __name__, "__repr__": ours.__repr__, "__reduce_ex__": reduce}
    return type(ours.__name__, (ours, theirs), members)


def _new_joint(ours: type, theirs: type) -> nn.Module:
    return object.__new__(_joint_class(ours, theirs))


class PackedProduct(PackedLayer):
    """A packed layer that multiplies by its weight."""

    bias: Tensor | None

    def _product(self, x: Tensor, grid: InputGrid | None) -> Tensor:
        """`x`, rounded token by token, times the weight, plus the bias."""
        # Module.__getattr__ would take as long as all the rest of a small layer's call.
        weight, factors = self._child("packed_weight"), self._child("_factors")._buffers["bits"]
        bias = bias_of(self) if factors is None else None
        y = try_rounded_linear(x, weight, bias, grid.rounding) if grid and grid.rounding else None
        if y is None:
            y = packed_linear(x if grid is None else grid(x), weight, bias)
        if factors is None:
            return y
        scaled = y * factors.view(torch.float32)
        return (scaled if self.bias is None else scaled + self.bias).to(y.dtype)

    def _child(self, name: str) -> Any:
        return self._modules.get(name) or getattr(self, name)  # the second in a tie


class PackedLinear(PackedProduct):
    """A linear layer (or Conv1D) that runs straight from its compressed weight."""

    kinds, kernel_op = (LINEAR, CONV1D), "linear"

    def forward(self, input: Tensor) -> Tensor:
        return self._product(input, self.activation_quantizer)
