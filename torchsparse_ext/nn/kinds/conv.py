"""Convolutions. Each filter is a row: by input channel, and then by place in the kernel."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backends.native.cpu.convolution import (
    FEWEST_FILTERS,
    Geometry,
    NativeConvolution,
    is_channels_last,
    native_convolution,
)
from ...backends.native.cpu.fast_path import move_channels
from ...pruning.patterns import Side
from ..kind import KINDS, Axis, Kind, bias_of
from ..packed import PackedLayer
from ..sparse import SparseLayer


class ConvKind(Kind):
    def packed_class(self) -> Any:
        return PackedConvLayer

    def compute(self, layer: Any, weight: Tensor, bias: Any, *args: Any, **kwargs: Any) -> Any:
        return layer._conv_forward(*args, weight, bias, **kwargs)

    def sample_input(self, layer: Any) -> Tensor:
        sizes = [d * k + 3 for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
        return torch.randn(1, layer.in_channels, *sizes).to(layer.weight)

    def input_rows(self, layer: Any, input: Tensor) -> Tensor:
        """Return each patch of the input as a row; with groups, a row for each group's channels."""
        batch = input if input.dim() == self.spatial_dims + 2 else input[None]
        geometry = _geometry(layer)
        if layer.padding_mode != "zeros":
            batch = F.pad(batch, layer._reversed_padding_repeated_twice, layer.padding_mode)
        patches = F.pad(batch, [side for pair in reversed(geometry.padding) for side in pair])
        steps = zip(geometry.kernel, geometry.stride, geometry.dilation, strict=True)
        for dim, (kernel, stride, dilation) in enumerate(steps, 2):
            patches = patches.unfold(dim, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
        return patches.movedim(1, 1 + self.spatial_dims).reshape(-1, layer.weight[0].numel())


def _geometry(layer: Any) -> Geometry:
    """Return a layer's present geometry, in which only zeros count as padding."""
    padding = layer.padding if layer.padding_mode == "zeros" else 0
    return Geometry.of(layer.kernel_size, layer.stride, padding, layer.dilation, layer.groups)


@KINDS.register
class Conv1dKind(ConvKind):
    name, module_class, spatial_dims, is_basic = "conv1d", nn.Conv1d, 1, False


@KINDS.register
class Conv3dKind(ConvKind):
    name, module_class, spatial_dims, is_basic = "conv3d", nn.Conv3d, 3, False


@KINDS.register
class Conv2dKind(ConvKind):
    name, module_class = "conv2d", nn.Conv2d
    spatial_dims, structured_patterns = 2, ("channels",)

    def training_class(self, layer: nn.Module) -> Any:
        return SparseConv2d

    def packed_class(self) -> Any:
        return PackedConv2d

    def axes(self, layer: nn.Module) -> dict[Side, Axis]:
        filters = {"weight": 0, "bias": 0}
        if is_depthwise(layer):
            return {"outputs": (("out_channels", "in_channels", "groups"), filters)}
        if layer.groups != 1:
            return {}
        inputs = ("in_channels",), {"weight": 1}
        return {"outputs": (("out_channels",), filters), "inputs": inputs}


CONV2D = Conv2dKind()


def is_depthwise(module: Any) -> bool:
    groups = module.groups if isinstance(module, nn.Conv2d) else 1
    return groups > 1 and groups == len(module.weight) == module.in_channels


class SparseConv2d(SparseLayer, nn.Conv2d):
    """An `nn.Conv2d` with the options of `SparseLinear`. Groups run along each flattened filter."""

    kind, plain_class = CONV2D, nn.Conv2d


class PackedConvLayer(PackedLayer):
    """Convolves straight from the packed weight. Where no kernel serves, that is decoded."""

    kinds: ClassVar[tuple[Kind, ...]] = (Conv1dKind(), CONV2D, Conv3dKind())

    @property
    def kernel_op(self) -> str:  # type: ignore[override]
        own: Any = self
        has_kernel = own.groups == 1 or own.out_channels >= FEWEST_FILTERS * own.groups
        return "linear" if has_kernel else "lookup"

    def forward(self, input: Tensor) -> Tensor:
        if (y := self._convolve(input)) is not None:
            return y
        y = super().forward(input)  # which also leaves a wrong shape to torch's own message
        is_batch = input.dim() == self.kind.spatial_dims + 2 > 3
        if is_batch and not torch.compiler.is_compiling() and is_channels_last(input):
            return y.movedim(1, -1).contiguous().movedim(-1, 1)
        return y

    def _convolve(self, x: Tensor) -> Tensor | None:
        """Return the output by a kernel of ours, or None if there is none for this call."""
        own: Any = self
        if torch.compiler.is_compiling():
            return None
        if x.shape[1:] == (own.in_channels, *own.kernel_size) and self._is_plain():
            y = self._linear(x.flatten(1), self.activation_quantizer)  # the images are the tokens
            return y.view(*y.shape, *[1] * len(own.kernel_size))
        if own.padding_mode != "zeros" and x.dim() == len(own.kernel_size) + 2:
            x = F.pad(x, own._reversed_padding_repeated_twice, own.padding_mode)
        return None if (native := self._native(x)) is None else native.run(x)

    def _native(self, x: Tensor, *folded: Any) -> NativeConvolution | None:
        """Prepare the kernel for `x`, which the caller has padded unless the padding is zeros."""
        packed = self._modules.get("packed_weight") or self.packed_weight
        return native_convolution(
            packed, self.activation_quantizer, _geometry(self), x, bias_of(self), *folded
        )

    def _is_plain(self) -> bool:
        """Return whether it has no groups, padding or dilation."""
        own: Any = self
        rank = len(own.kernel_size)
        is_padded = own.padding not in (0, (0,) * rank, "valid", "same")
        is_padded |= any(own._reversed_padding_repeated_twice)
        return own.groups == 1 and not is_padded and own.dilation in (1, (1,) * rank)


class PackedConv2d(PackedConvLayer, nn.Conv2d):  # type: ignore[override]
    """A 1x1 convolution can also run as a linear layer over pixels, on any device or in a graph."""

    kinds = (CONV2D,)

    @property
    def is_pointwise(self) -> bool:
        return self.kernel_size == (1, 1) and self._is_plain()

    def forward(self, input: Tensor) -> Tensor:
        fits = input.dim() in (3, 4) and input.shape[-3] == self.in_channels
        if not (fits and self.is_pointwise):
            return super().forward(input)
        grid, is_last = self.activation_quantizer, input.dim() == 4 and is_channels_last(input)
        # With floats, channels last are already in the order of a linear layer's input.
        if (grid is not None or not is_last) and (output := self._convolve(input)) is not None:
            return output
        if grid is not None and grid.range is None:  # the range is a whole image's, not a pixel's
            input, grid = self.kind.by_token(grid, input), None
        down, across = (self.stride,) * 2 if isinstance(self.stride, int) else self.stride
        pixels = move_channels(input[..., ::down, ::across], to_last=True)
        output = self._linear(pixels, grid)
        return output.movedim(-1, -3) if is_last else move_channels(output, False).contiguous()
