"""Group quantization on the full-range grid, in torch's own ops on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import Encoding, Matrix
from ..formats.matrix import saturate
from ._apply_mask import apply_mask, define_masking
from ._checks import KERNEL_DTYPES, check_companion, check_dtype
from ._library import as_rows, needs_torch_ops
from ._stochastic_fake_quantize import dither

# Float16 holds the bfloat16 values that are multiples of the first, up to the second.
_FLOAT16_STEP, _FLOAT16_LIMIT = 2.0**-24, 65280.0


def scale_for(extreme: Tensor, bits: int, group_size: int | None) -> Tensor:
    """Return the signed bfloat16 value, as float32, that gives `extreme` the lowest level.

    It is the nearest one: at 8 bits, a scale that was rounded up could leave that level unused.
    """
    scale = extreme * -(0.5 ** (bits - 1))
    if (bits, group_size) == (4, 32):  # GGUF's Q4_0, whose scales are float16
        scale = scale.clamp(-_FLOAT16_LIMIT, _FLOAT16_LIMIT).bfloat16().float()
        scale = (scale / _FLOAT16_STEP).round() * _FLOAT16_STEP
    return scale.bfloat16().float() + 0.0  # no -0


def _round_groups(
    x: Tensor, bits: int, group_size: int | None, noise: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the levels of a matrix as [rows, groups, size], and scales as [rows, groups, 1].

    A kept NaN or infinity makes its group's scale NaN.
    """
    cols, half = x.shape[1], 2 ** (bits - 1)
    size = min(group_size or cols, cols)

    def grouped(matrix: Tensor) -> Tensor:
        padded = F.pad(matrix, (0, -cols % size)) if cols % size else matrix
        return padded.unflatten(1, (-1, size))

    groups = grouped(apply_mask(x, mask).float())
    extreme = groups.gather(2, groups.abs().max(2, keepdim=True).indices)
    scale = torch.where(extreme.isfinite(), scale_for(extreme, bits, group_size), torch.nan)
    levels = groups / torch.where(scale == 0, 1, scale)
    if noise is not None:
        levels += grouped(dither(noise))
    return levels.round_().clamp_(-half, half - 1), scale


def full_range_quantize(
    x: Tensor, bits: int, group_size: int | None, noise: Tensor | None, mask: Tensor | None
) -> Matrix:
    """Return the codes and scales that decode to `full_range_fake_quantize` of a finite matrix."""
    _check(x, mask)
    levels, scale = _round_groups(x.detach(), bits, group_size, noise, mask)
    rows, cols = x.shape
    codes = levels.add_(2 ** (bits - 1)).to(torch.uint8).flatten(1)[:, :cols].contiguous()
    encoding = Encoding(rows, cols, x.dtype, bits, levels.shape[2])
    return Matrix(encoding, codes, scale.squeeze(2).bfloat16().contiguous())


def full_range_fake_quantize(
    x: Tensor, bits: Tensor, group_size: int | None, noise: Tensor | None, mask: Tensor | None
) -> Tensor:
    """Round `x` in groups along its last dimension, with a straight-through gradient.

    A bit width of 0 only applies the mask.
    """
    if not needs_torch_ops():
        return _op(x, bits, group_size, noise, mask)
    kept = apply_mask(x, mask)
    return _op(x.detach(), bits, group_size, noise, mask) + (kept - kept.detach())


def _check(x: Tensor, mask: Tensor | None) -> None:
    check_dtype("fake_quantize", "x", x, KERNEL_DTYPES)
    check_companion("fake_quantize", "mask", mask, torch.bool, x.shape, x)


def _fake(
    x: Tensor, bits: Tensor, group_size: int | None, noise: Tensor | None, mask: Tensor | None
) -> Tensor:
    _check(x, mask)
    return x.new_empty(x.shape)


def _compute(
    x: Tensor, bits: Tensor, group_size: int | None, noise: Tensor | None, mask: Tensor | None
) -> Tensor:
    _check(x, mask)
    x = x.detach()
    if not (bit_width := int(bits)) or x.numel() == 0:
        return apply_mask(x, mask).clone(memory_format=torch.contiguous_format)
    noise, mask = (t if t is None else as_rows(t) for t in (noise, mask))
    levels, scale = _round_groups(as_rows(x), bit_width, group_size, noise, mask)
    rounded = saturate(levels.mul_(scale), x.dtype).flatten(1)[:, : x.shape[-1]]
    return apply_mask(rounded, mask).contiguous().view(x.shape)


_op = define_masking(
    "full_range_fake_quantize(Tensor x, Tensor bits, int? group_size, Tensor? noise, "
    "Tensor? mask) -> Tensor",
    _compute,
    _fake,
)
