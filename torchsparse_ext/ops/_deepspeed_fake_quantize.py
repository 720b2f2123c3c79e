"""DeepSpeed's quantization formulas. Files and exported programs name them, so they live here.

With L = 2^bits, a group's range is cut into L steps, not L - 1, so its top is clipped by about one.
Scales are float32, and a group that has no range is left as it is.
"""

from typing import Literal

import torch
from torch import Tensor

from ..backends.reference.fake_quantize import dither
from ..backends.scalars import read_scalar
from ..formats.matrix import saturate
from ._library import define

Scheme = Literal["symmetric", "asymmetric", "ternary", "binary"]


def round_groups(
    x: Tensor,
    scheme: Scheme,
    bits: int | Tensor,
    groups: int,
    bounds: tuple[Tensor, Tensor] | None = None,
    noise: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Fake-quantize flattened `x` in `groups` equal runs. Return it, and each group's scale."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    values = x.detach().reshape(groups, -1).to(dtype)
    if scheme in ("ternary", "binary"):
        magnitudes = values.abs()
        levels, scale = values.sign(), magnitudes.mean(1, keepdim=True)
        if scheme == "ternary":
            large = magnitudes > 0.7 * scale
            levels, count = levels * large, large.sum(1, keepdim=True).clamp(min=1)
            scale = (magnitudes * large).sum(1, keepdim=True) / count
        return saturate(levels * scale, x.dtype).view(x.shape), scale

    steps = 2.0**bits
    low, high = (end.to(dtype) for end in bounds or values.aminmax(dim=1, keepdim=True))
    if scheme == "symmetric":
        scale = torch.maximum(low.abs(), high) / (steps / 2)
        lowest = torch.zeros_like(scale) - steps / 2
        levels = values / scale
    else:
        scale = high / steps - low / steps
        lowest = (low / scale).round()
        levels = (values - lowest * scale) / scale
    levels = (levels if noise is None else levels + dither(noise).reshape(levels.shape)).round()
    levels = levels if scheme == "symmetric" else levels + lowest
    rounded = torch.where(scale == 0, values, levels.clamp(lowest, lowest + steps - 1) * scale)
    return saturate(rounded, x.dtype).view(x.shape), scale


def scheme_for(bits: int, symmetric: bool) -> Scheme:
    """Return the scheme that DeepSpeed gives weights of this bit width."""
    if bits < 3:
        return "ternary" if bits == 2 else "binary"
    return "symmetric" if symmetric else "asymmetric"


def _compute(
    weight: Tensor, bits: Tensor, groups: int, symmetric: bool, noise: Tensor | None
) -> Tensor:
    if not (bit_width := read_scalar(bits)) or weight.numel() == 0:
        return weight.clone(memory_format=torch.contiguous_format)
    return round_groups(weight, scheme_for(bit_width, symmetric), bit_width, groups, noise=noise)[0]


deepspeed_fake_quantize = define(
    "deepspeed_fake_quantize(Tensor weight, Tensor bits, SymInt groups, bool symmetric, "
    "Tensor? noise) -> Tensor",
    _compute,
    lambda weight, *_: weight.new_empty(weight.shape),
    lambda ctx, inputs, output: None,
    lambda ctx, grad: (grad, *[None] * 4),
)
