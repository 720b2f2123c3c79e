"""The default grid, computed in float32 over the kept weights of each group of a [rows, cols]."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import Encoding, GridParams, Matrix
from ...formats.bits import ceil_div, pad_last
from ...formats.matrix import saturate
from ..scalars import read_scalar
from .masked_matmul import apply_mask


class Rounded(NamedTuple):
    """Quantized groups: each weight is level * scale, and its code is level + zero."""

    levels: Tensor
    scale: Tensor
    zero: Tensor | int


def round_scale_up(scale: Tensor) -> Tensor:
    """Round a scale up to a finite bfloat16 value, so that any code times it is exact."""
    bits = scale.nan_to_num(0).clamp(max=torch.finfo(torch.bfloat16).max).view(torch.int32)
    return ((bits + 0xFFFF) & ~0xFFFF).view(torch.float32)


def divide(x: Tensor, divisor: Tensor | int) -> Tensor:
    """Return x / divisor, treating a divisor of zero as one."""
    if isinstance(divisor, int):
        return x / x.new_full((), divisor)  # CUDA would multiply by a Python number's reciprocal
    return x / torch.where(divisor > 0, divisor, 1)


def dither(noise: Tensor) -> Tensor:
    """Map uint8 noise evenly onto (-0.5, 0.5). Uniform noise makes the rounding unbiased."""
    return (noise.float() - 127.5) / 256


def symmetric_grid(groups: Tensor, bits: int) -> Rounded:
    top = 2 ** (bits - 1) - 1
    scale = round_scale_up(divide(groups.abs().amax(2, keepdim=True), top))
    return Rounded(divide(groups, scale).round().clamp(-top, top), scale, top + 1)


def asymmetric_grid(groups: Tensor, bits: int) -> Rounded:
    top = 2**bits - 1
    low = groups.amin(2, keepdim=True).clamp(max=0)
    high = groups.amax(2, keepdim=True).clamp(min=0)
    span = high - low
    step = torch.where(span.isinf(), divide(high, top) - divide(low, top), divide(span, top))
    scale = round_scale_up(step.abs())
    zero = divide(-low, scale).round().clamp(max=top)
    return Rounded(divide(groups, scale).round().clamp(-zero, top - zero), scale, zero)


def sign_grid(groups: Tensor, kept: Tensor, bits: int) -> Rounded:
    """Quantize to signs: all of them at 1 bit, and at 2 those above 0.7 of the mean magnitude."""
    magnitudes = groups.abs()

    def mean_over(chosen: Tensor) -> Tensor:
        terms, count = magnitudes * chosen, chosen.sum(2, keepdim=True).clamp(min=1)
        if groups.is_mps:  # it has no float64, so a sum that overflows is taken of smaller terms
            mean = terms.sum(2, keepdim=True) / count
            shrunk = (terms * 2.0**-32).sum(2, keepdim=True) / count
            return torch.where(mean.isinf(), shrunk * 2.0**32, mean)
        # In float64, the order of the additions almost never matters, and the sum cannot overflow.
        return (terms.sum(2, keepdim=True, dtype=torch.float64) / count).float()

    if bits == 2:
        kept = magnitudes > 0.7 * mean_over(kept)
    return Rounded(groups.sign() * kept, round_scale_up(mean_over(kept)), 2)


def round_groups(
    x: Tensor, bits: int, group_size: int, symmetric: bool, mask: Tensor | None
) -> Rounded:
    """Quantize to [rows, groups, group_size or 1]. A kept NaN or infinity makes its scale NaN."""
    count = ceil_div(x.shape[1], group_size)

    def grouped(tensor: Tensor) -> Tensor:
        return pad_last(tensor, count * group_size).unflatten(1, (count, group_size))

    groups = grouped((x if mask is None else apply_mask(x, mask)).float())
    if not symmetric:
        rounded = asymmetric_grid(groups, bits)
    elif bits > 2:
        rounded = symmetric_grid(groups, bits)
    else:
        kept = torch.ones_like(x, dtype=torch.bool) if mask is None else mask
        rounded = sign_grid(groups, grouped(kept), bits)
    finite = groups.abs().amax(2, keepdim=True).isfinite()
    return rounded._replace(scale=torch.where(finite, rounded.scale, torch.nan))


def fake_quantize(
    x: Tensor, bits: int | Tensor, group_size: int, symmetric: bool, mask: Tensor | None
) -> Tensor:
    """Quantize and decode x. `bits` is a tensor if a schedule changes it; 0 only masks x."""
    if bits := read_scalar(bits):
        levels, scale, _ = round_groups(x, bits, group_size, symmetric, mask)
        x = saturate(levels * scale, x.dtype).flatten(1)[:, : x.shape[1]]
    return x.clone(memory_format=torch.contiguous_format) if mask is None else apply_mask(x, mask)


def round_tokens(x: Tensor, grid: GridParams) -> Tensor:
    """Fake-quantize x[..., K] over a fixed range or each token's own. A NaN fills its token."""
    bits, symmetric, scale, zero = grid
    if not scale:
        tokens = x.reshape(-1, x.shape[-1])
        return fake_quantize(tokens, bits, x.shape[-1], symmetric, None).view(x.shape)
    levels = (x.float() / scale).round().clamp(symmetric - zero, 2**bits - 1 - zero)
    return saturate(levels * scale, x.dtype).masked_fill(x.isnan().any(-1, True), torch.nan)


def quantize(x: Tensor, encoding: Encoding, mask: Tensor | None) -> Matrix:
    """Return the codes and scales that decode to `fake_quantize` of a finite `x`."""
    assert encoding.bits is not None
    levels, scale, zero = round_groups(
        x, encoding.bits, encoding.group_size, encoding.symmetric, mask
    )
    codes = (levels + zero).to(torch.uint8).flatten(1)[:, : encoding.cols].contiguous()
    zero_points = zero.squeeze(2).to(torch.uint8) if isinstance(zero, Tensor) else None
    return Matrix(encoding, codes, scale.squeeze(2).bfloat16(), zero_points)
