"""The grid of `ops.fake_quantize`, which the kernels implement."""

import torch
from torch import Tensor

from ...backends.reference.fake_quantize import divide, round_scale_up
from ...formats import GridParams, Matrix
from ...formats.matrix import saturate
from ...ops._fake_quantize import fake_quantize, quantize, scheduled_fake_quantize
from ...ops._stochastic_fake_quantize import requantize_with_noise, stochastic_fake_quantize
from ...ops._straight_through import straight_through
from .base import GRIDS, Grid


@GRIDS.register
class DefaultGrid(Grid):
    """Evenly spaced levels with bfloat16 scales; ternary or binary if symmetric below 3 bits.

    A subclass may round differently, so it does not get the kernels.
    """

    name, has_static_range, takes_noise = "default", True, True

    def encode(
        self, weight: Tensor, bits: int, mask: Tensor | None, noise: Tensor | None
    ) -> Matrix:
        nearest = quantize(weight, bits, self.group_size, self.symmetric, mask)
        return nearest if noise is None else requantize_with_noise(nearest, weight, mask, noise)

    def fake_quantize(
        self, weight: Tensor, bits: Tensor | int, mask: Tensor | None, noise: Tensor | None
    ) -> Tensor:
        if type(self) is not DefaultGrid:
            return super().fake_quantize(weight, bits, mask, noise)
        if not isinstance(bits, Tensor):
            return fake_quantize(weight, bits, self.group_size, symmetric=self.symmetric, mask=mask)
        if noise is None:
            return scheduled_fake_quantize(weight, bits, self.group_size, self.symmetric, mask)
        return stochastic_fake_quantize(weight, bits, self.group_size, self.symmetric, noise, mask)

    def quantize_activations(self, x: Tensor, bits: Tensor | int, bounds: Tensor | None) -> Tensor:
        if bounds is None:
            return super().quantize_activations(x, bits, bounds)
        values, (scale, lowest, highest) = x.detach(), self._static_levels(bounds, bits)
        levels = divide(values.float(), scale).round().clamp(lowest, highest)
        rounded = torch.where((scale > 0) & (bits > 0), saturate(levels * scale, x.dtype), values)
        return straight_through(rounded, x)

    def kernel_params(self, bits: int, bounds: Tensor | None) -> GridParams | None:
        if type(self) is not DefaultGrid:
            return None
        if bounds is None:
            return GridParams(bits, self.symmetric)
        scale, lowest, _ = map(float, self._static_levels(bounds, bits))
        return (
            GridParams(bits, self.symmetric, scale, int(self.symmetric - lowest)) if scale else None
        )

    def _static_levels(self, bounds: Tensor, bits: Tensor | int) -> tuple[Tensor, ...]:
        """Return the scale for the range `bounds`, and the lowest and highest level."""
        low, high = bounds[0].clamp(max=0), bounds[1].clamp(min=0)
        top = torch.ones_like(low) * (((1 << bits) >> int(self.symmetric)) - 1)
        if self.symmetric:
            return round_scale_up(divide(torch.maximum(-low, high), top)), -top, top
        scale = round_scale_up(divide(high - low, top))
        zero = divide(-low, scale).round().clamp(max=top)
        return scale, -zero, top - zero
