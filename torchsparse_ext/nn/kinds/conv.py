"""Two-dimensional convolutions. Each filter is a row: input channel, then height, then width."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...backends.native.cpu.fast_path import move_channels
from ...pruning.patterns import Side
from ..kind import KINDS, Axis, Kind
from ..packed import PackedLayer
from ..sparse import SparseLayer


@KINDS.register
class Conv2dKind(Kind):
    name, module_class = "conv2d", nn.Conv2d
    spatial_dims, structured_patterns = 2, ("channels",)

    def training_class(self, layer: nn.Module) -> Any:
        return SparseConv2d

    def packed_class(self) -> Any:
        return PackedConv2d

    def compute(self, layer: Any, weight: Tensor, bias: Any, *args: Any, **kwargs: Any) -> Any:
        return layer._conv_forward(*args, weight, bias, **kwargs)

    def axes(self, layer: nn.Module) -> dict[Side, Axis]:
        filters = {"weight": 0, "bias": 0}
        if is_depthwise(layer):
            return {"outputs": (("out_channels", "in_channels", "groups"), filters)}
        if layer.groups != 1:
            return {}
        inputs = ("in_channels",), {"weight": 1}
        return {"outputs": (("out_channels",), filters), "inputs": inputs}

    def input_rows(self, layer: Any, input: Tensor) -> Tensor:
        """Return each patch of the image as a row; with groups, a row for each group's channels."""
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        padded = F.pad(input, layer._reversed_padding_repeated_twice, mode)
        patches = F.unfold(padded, layer.kernel_size, layer.dilation, 0, layer.stride)
        return patches.mT.reshape(-1, layer.weight[0].numel())


CONV2D = Conv2dKind()


def is_depthwise(module: Any) -> bool:
    groups = module.groups if isinstance(module, nn.Conv2d) else 1
    return groups > 1 and groups == len(module.weight) == module.in_channels


class SparseConv2d(SparseLayer, nn.Conv2d):
    """An `nn.Conv2d` with the options of `SparseLinear`. Groups run along each flattened filter."""

    kind, plain_class = CONV2D, nn.Conv2d


class PackedConv2d(PackedLayer, nn.Conv2d):  # type: ignore[override]
    """Runs a 1x1 convolution as a linear layer over pixels. Any other is decoded on every call."""

    kinds = (CONV2D,)

    @property
    def is_pointwise(self) -> bool:
        unpadded = isinstance(self.padding, str) or not any(self.padding)
        return self.kernel_size == (1, 1) and self.groups == 1 and unpadded

    @property
    def kernel_op(self) -> str:  # type: ignore[override]
        return "linear" if self.is_pointwise else "lookup"

    def forward(self, input: Tensor) -> Tensor:
        fits = input.dim() in (3, 4) and input.shape[-3] == self.in_channels
        if not (fits and self.is_pointwise):
            return super().forward(input)  # which also leaves a wrong shape to torch's own message
        grid = self.activation_quantizer
        if grid is not None and grid.range is None:  # the range is a whole image's, not a pixel's
            input, grid = self.kind.by_token(grid, input), None
        pixels = move_channels(input[..., :: self.stride[0], :: self.stride[1]], to_last=True)
        output = self._linear(pixels, grid)
        if input.dim() == 4 and input.stride(1) == 1 and not input.is_contiguous():
            return output.movedim(-1, -3)  # channels last, as the input is
        return move_channels(output, to_last=False).contiguous()
