"""Convolutions with a packed weight, and what can be folded into them."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import extension
from .fast_path import is_plain_inference, move_channels
from .layers import native_layer, native_vector
from .outputs import empty

# A group with fewer filters than this, as in a depthwise layer, is faster in torch's own kernels.
FEWEST_FILTERS = 8
NORM_VECTORS = ("running_mean", "running_var", "weight", "bias")


class Geometry(NamedTuple):
    """Each field but `groups` has an entry for each spatial dimension."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]  # before and after
    dilation: tuple[int, ...]
    groups: int

    @staticmethod
    def of(kernel: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> "Geometry":
        """Read the arguments of `F.conv2d`, or of its like."""

        def each(value: Any) -> tuple[int, ...]:
            values = (value,) if isinstance(value, int) else tuple(value)
            return values * len(kernel) if len(values) == 1 else values

        if isinstance(padding, str):
            spans = (
                d * (k - 1) * (padding == "same")
                for k, d in zip(kernel, each(dilation), strict=True)
            )
            sides = tuple((span // 2, span - span // 2) for span in spans)
        else:
            sides = tuple((side, side) for side in each(padding))
        return Geometry(tuple(kernel), each(stride), sides, each(dilation), groups)


@lru_cache(maxsize=1024)
def _axes(geometry: Geometry, sizes: tuple[int, ...]) -> tuple[list[Any], tuple[int, ...]] | None:
    """Return the kernel's three axes and the output's sizes, or None if they make no sense."""
    if {len(field) for field in geometry[:4]} != {len(sizes)} or math.prod(sizes) >= 1 << 30:
        return None
    axes, outputs = [extension.module.Axis(1, 1, 1, 1, 0, 1)] * (3 - len(sizes)), []
    for size, kernel, stride, sides, dilation in zip(sizes, *geometry[:4], strict=True):
        reach = size + sum(sides) - dilation * (kernel - 1)
        if min(size, stride, dilation, reach) < 1 or min(sides) < 0:
            return None
        outputs.append((reach - 1) // stride + 1)
        axes.append(extension.module.Axis(size, outputs[-1], kernel, stride, sides[0], dilation))
    return (axes, tuple(outputs)) if math.prod(outputs) < 1 << 30 else None


class NativeConvolution(NamedTuple):
    """The kernel's struct for inputs of one shape. It points into the tensors of its modules."""

    struct: Any
    shape: tuple[int, ...]  # of the output

    def run(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        floats = _channels_first(x)
        y, added = (
            empty(floats, self.shape),
            None if residual is None else _channels_first(residual),
        )
        extension.call_kernel("convolve", self.struct, self.shape[0], floats, added, y)
        if is_channels_last(x) and x.dim() == 4:
            y = move_channels(y, to_last=True).movedim(-1, 1)
        elif is_channels_last(x) and x.dim() == 5:
            y = y.contiguous(memory_format=torch.channels_last_3d)
        return y if floats is x else y.to(x.dtype)


def native_convolution(
    packed: Any,
    inputs: Any,
    geometry: Geometry,
    x: Tensor,
    bias: Tensor | None,
    norm: Any = None,
    activation: str = "none",
) -> NativeConvolution | None:
    """Prepare to convolve images like `x`, rounded on the grid `inputs`; None if no kernel can.

    A batch `norm` in eval mode, a residual and the `activation` follow, in this order.
    """
    (rows, cols), groups = packed.shape, geometry.groups
    is_suited = groups == 1 or (groups > 1 and rows >= FEWEST_FILTERS * groups)
    if not is_suited or (layer := native_layer(packed, inputs, x, bias)) is None:
        return None
    if x.dim() != len(geometry.kernel) + 2 or (found := _axes(geometry, x.shape[2:])) is None:
        return None
    if rows % groups or x.shape[1] * math.prod(geometry.kernel) != cols * groups:
        return None
    vectors = (native_vector(norm and getattr(norm, name)) for name in NORM_VECTORS)
    batch_norm = extension.module.BatchNorm(*vectors, norm.eps if norm else 0)
    function = getattr(extension.module.Activation, activation)
    struct = extension.module.Convolution(layer, groups, found[0], batch_norm, function)
    return NativeConvolution(struct, (len(x), rows, *found[1]))


def try_max_pool(pool: Any, x: Tensor) -> Tensor | None:
    """Return what an `nn.MaxPool2d` does, or None for a call that is left to torch."""
    if not (is_plain_inference(x) and x.dtype is torch.float32 and x.dim() == 4):
        return None
    kernel = (size,) * 2 if isinstance(size := pool.kernel_size, int) else tuple(size)
    geometry = Geometry.of(kernel, pool.stride, pool.padding, pool.dilation, 1)
    if pool.ceil_mode or not x.is_contiguous() or (found := _axes(geometry, x.shape[2:])) is None:
        return None
    if any(2 * sides[0] > size for sides, size in zip(geometry.padding, kernel, strict=True)):
        return None  # torch refuses it
    y = empty(x, (*x.shape[:2], *found[1]))
    extension.call_kernel("max_pool", *found[0][1:], x.shape[:2].numel(), x, y)
    return y


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and not x.is_contiguous()


def _channels_first(x: Tensor) -> Tensor:
    if x.dtype is torch.float32 and x.is_contiguous():
        return x
    if x.dim() == 4 and is_channels_last(x):
        x = move_channels(x.movedim(1, -1), to_last=False)
    return x.float().contiguous()
