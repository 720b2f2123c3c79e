"""Two-dimensional convolutions."""

from typing import Any

from torch import Tensor, nn

from ...backends.native.cpu.fast_path import move_channels
from ..kind import CONV2D
from ..sparse import SparseLayer
from .linear import PackedProduct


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
        if self.is_sharded:
            raise RuntimeError(
                f"{self!r} was called with a sharded weight, which only linear layers and "
                "embeddings can be; shard it with fully_shard, and call the wrapped module."
            )
        input = self._prepared(input)
        weight = self.kind.from_matrix(self._transformed(), self.weight.shape)
        return self._conv_forward(input, weight, self.effective_bias())


class PackedConv2d(PackedProduct, nn.Conv2d):  # type: ignore[override]
    """A pointwise one is a linear layer over pixels. Any other decodes `weight` on every call."""

    kinds = (CONV2D,)

    @property
    def is_pointwise(self) -> bool:
        unpadded = isinstance(self.padding, str) or not any(self.padding)
        return self.kernel_size == (1, 1) and self.groups == 1 and unpadded

    @property
    def kernel_op(self) -> str:  # type: ignore[override]
        return "linear" if self.is_pointwise else "lookup"

    def forward(self, input: Tensor) -> Tensor:
        grid = self.activation_quantizer
        as_linear = (
            self.is_pointwise and input.dim() in (3, 4) and input.shape[-3] == self.in_channels
        )
        # A range that is not fixed belongs to a whole image, which the product cannot see.
        if grid is not None and (grid.range is None or not as_linear):
            input, grid = self.kind.by_token(grid, input), None
        if not as_linear:  # which also leaves a wrong shape to torch's own message
            return self._conv_forward(input, self._decoded(), self.bias)
        pixels = move_channels(input[..., :: self.stride[0], :: self.stride[1]], to_last=True)
        output = self._product(pixels, grid)
        if input.dim() == 4 and input.stride(1) == 1 and not input.is_contiguous():
            return output.movedim(-1, -3)  # channels last, as the input is
        return move_channels(output, to_last=False).contiguous()
