"""Linear layers, and GPT-2's `Conv1D`, which is a linear layer with a transposed weight."""

from abc import ABCMeta
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from ...distributed.data_parallel import is_replica
from ...ops._masked_matmul import masked_matmul, pruned_matmul
from ...pruning.patterns import Side
from .. import tensor_parallel
from ..kind import KINDS, Axis, Kind
from ..packed import PackedLayer
from ..projection import Projection
from ..sparse import SparseLayer


class Conv1D(nn.Module):
    """The plain form of a `SparseConv1D` that was not made from Transformers' own `Conv1D`."""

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


@KINDS.register
class LinearKind(Kind):
    name = "linear"
    module_class: ClassVar[Any] = nn.Linear
    structured_patterns = ("rows", "heads")

    def training_class(self, layer: nn.Module) -> Any:
        return SparseProjection if isinstance(layer, Projection) else SparseLinear

    def packed_class(self) -> Any:
        return PackedLinear

    def axes(self, layer: nn.Module) -> dict[Side, Axis]:
        return {
            "outputs": (("out_features",), {"weight": 0, "bias": 0}),
            "inputs": (("in_features",), {"weight": 1}),
        }


@KINDS.register
class TransposedLinearKind(LinearKind):
    name, module_class, transposed = "transposed_linear", Conv1D, True

    @classmethod
    def matches(cls, base: type, module: Any) -> bool:
        return base.__name__ == "Conv1D" and hasattr(module, "nf")  # without importing Transformers

    def training_class(self, layer: nn.Module) -> Any:
        return SparseConv1D

    def packed_class(self) -> Any:
        return PackedConv1D

    def axes(self, layer: nn.Module) -> dict[Side, Axis]:
        return {"outputs": (("nf",), {"weight": 1, "bias": 0}), "inputs": (("nx",), {"weight": 0})}


LINEAR, TRANSPOSED_LINEAR = LinearKind(), TransposedLinearKind()


class _SparseProduct(SparseLayer):
    """A linear layer in training, whose kernels can skip the pruned weights."""

    bias: nn.Parameter

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_nested and (operands := self._masked_operands()):
            return masked_matmul(input, *operands)
        if self.is_sharded:
            weight = self.kind.to_matrix(tensor_parallel.effective_weight(self))
            input = tensor_parallel.effective_input(self, input)
            return F.linear(input, weight, self.effective_bias())
        input = self._effective_input(input)
        pruning = self.pruning
        # A mask that is copied for each call would have to be read back to choose a GPU kernel.
        is_copied = input.is_cuda and (self.is_gathered or is_replica(self))
        if pruning is None or not pruning.enabled or input.is_nested or is_copied:
            return F.linear(input, self._effective_matrix(), self.effective_bias())
        if self.only_masks:
            return masked_matmul(input, self.matrix(), pruning.mask, self.bias)
        weight, bias = self._effective_matrix(), self.effective_bias()
        return pruned_matmul(input, weight, pruning.mask, bias, self.needs_dense_gradient)

    def _masked_operands(self) -> tuple[Tensor, Tensor, Tensor | None] | None:
        """Return the matrix, mask and bias if they are all that `forward` needs, as is usual.

        This avoids `Module.__getattr__`, a few calls of which take as long as a GPU launch.
        """
        pruning: Any = self._modules.get("pruning")
        if (
            is_compiling()
            or not self.was_called
            or self.is_sharded
            or self.is_gathered
            or pruning is None
            or not pruning.enabled
            or pruning.criterion.needs_dense_gradient
            or self.quantization
            or self.activation_quantizer
            or self.input_pruning
            or self.output_pruning
            or (weight := self._parameters.get("weight")) is None
            or "bias" not in self._parameters
        ):
            return None
        mask, matrix = pruning._buffers["mask"], weight.T if self.kind.transposed else weight
        return (matrix, mask, self._parameters["bias"]) if mask.shape == matrix.shape else None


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
        sizes = (in_features, out_features, bias, device, dtype)
        super().__init__(
            *sizes, sparsity=sparsity, pattern=pattern, bits=bits, group_size=group_size
        )


class SparseProjection(_SparseProduct, Projection):
    """An input projection of `nn.MultiheadAttention` in training."""

    kind, plain_class = LINEAR, Projection


class SparseConv1D(_SparseProduct, Conv1D):
    """GPT-2's linear layer from `nx` inputs to `nf` outputs, whose weight is [inputs, outputs].

    Groups and patterns run along the inputs. `options` are those of `SparseLinear`.
    """

    kind, plain_class = TRANSPOSED_LINEAR, Conv1D

    def __init__(self, nf: int, nx: int, **options: Any) -> None:
        super().__init__(nf, nx, **options)


class _PackedProduct(PackedLayer):
    kinds, kernel_op = (LINEAR, TRANSPOSED_LINEAR), "linear"

    def forward(self, input: Tensor) -> Tensor:
        return self._linear(input, self.activation_quantizer)


class PackedLinear(_PackedProduct, nn.Linear, metaclass=ABCMeta):  # type: ignore[override, misc]
    """A linear layer that runs straight from its compressed weight."""


@PackedLinear.register
class PackedConv1D(_PackedProduct):
    """The same for GPT-2's `Conv1D`. It counts as a `PackedLinear`, but not as an `nn.Linear`."""
