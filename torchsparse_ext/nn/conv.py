"""Two-dimensional convolutions."""

from typing import Any

from torch import Tensor, nn

from .kinds import CONV2D
from .packed import PackedLayer
from .sparse import SparseLayer


class SparseConv2d(SparseLayer, nn.Conv2d):
    """An `nn.Conv2d` with the options of `SparseLinear`. Groups run along each flattened filter."""

    kind, plain_class = CONV2D, nn.Conv2d

    def __init__(
        self,
        *args: Any,
        sparsity: float = 0.0,
        pattern: str = "unstructured",
        bits: int | None = None,
        group_size: int | None = 128,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._configure(sparsity=sparsity, pattern=pattern, bits=bits, group_size=group_size)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.kind.from_matrix(self._transformed(), self.weight.shape)
        return self._conv_forward(self._prepared(input), weight, self.effective_bias())


class PackedConv2d(PackedLayer, nn.Conv2d):  # type: ignore[override]
    """Smaller, but no faster: every call decodes `weight`."""

    kinds, kernel_op = (CONV2D,), "lookup"

    def forward(self, input: Tensor) -> Tensor:
        if self.activation_quantizer is not None:
            input = self.kind.by_token(self.activation_quantizer, input)
        return self._conv_forward(input, self.weight, self.bias)
