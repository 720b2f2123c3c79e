"""Quantization on the default grid, with noise added to each weight before it is rounded.

`noise` is uint8 in the weight's shape.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..backends.reference.fake_quantize import dither
from ..backends.scalars import read_scalar
from ..formats import Matrix
from ._apply_mask import apply_mask, define_masking
from ._fake_quantize import quantize, scheduled_fake_quantize


def requantize_with_noise(
    nearest: Matrix, weight: Tensor, mask: Tensor | None, noise: Tensor
) -> Matrix:
    """Keep the scales of `nearest`, and let `noise` choose between each weight's two neighbours."""
    e, scales, weight = nearest.encoding, nearest.scales, apply_mask(weight.detach(), mask)
    assert e.bits is not None and scales is not None
    step = nearest.per_column(torch.where(scales > 0, scales, 1)).float()
    codes = (weight / step + dither(noise)).round_() + nearest.zero_values()
    codes.clamp_(int(e.symmetric), 2**e.bits - 1)
    return replace(nearest, values=codes.to(torch.uint8).contiguous())


def _compute(
    weight: Tensor,
    bits: Tensor,
    group_size: int | None,
    symmetric: bool,
    noise: Tensor,
    mask: Tensor | None,
) -> Tensor:
    if not (bit_width := read_scalar(bits)):
        return scheduled_fake_quantize(weight.detach(), bits, group_size, symmetric, mask)
    nearest = quantize(weight, bit_width, group_size, symmetric, mask)
    return requantize_with_noise(nearest, weight, mask, noise).decode().contiguous()


stochastic_fake_quantize = define_masking(
    "stochastic_fake_quantize(Tensor weight, Tensor bits, int? group_size, bool symmetric, "
    "Tensor noise, Tensor? mask) -> Tensor",
    _compute,
    lambda weight, *_: weight.new_empty(weight.shape),
)
