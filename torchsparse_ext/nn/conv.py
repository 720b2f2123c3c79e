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
        self._note_call()
        return self._conv_forward(input, self.effective_weight(), self.bias)


class PackedConv2d(PackedLayer, nn.Conv2d):  # type: ignore[override]
    """Smaller, but no faster: torch's own forward reads `weight`, which decodes it."""

    kinds, kernel_op = (CONV2D,), "lookup"
