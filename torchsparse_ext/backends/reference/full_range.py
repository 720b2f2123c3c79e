"""The full-range grid, computed in float32 over each group of a matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import Encoding, Matrix
from ...formats.matrix import saturate
from ..scalars import read_scalar
from .fake_quantize import dither
from .masked_matmul import apply_mask

# Float16 holds the bfloat16 values that are multiples of the first, up to the second.
_FLOAT16_STEP, _FLOAT16_LIMIT = 2.0**-24, 65280.0
GGUF_GROUP_SIZE = 32  # the scales of such groups must be float16 values too


def scale_for(extreme: Tensor, bits: int, group_size: int | None) -> Tensor:
    """Return the signed bfloat16 value, as float32, that gives `extreme` the lowest level.

    It is the nearest one: at 8 bits, a scale that was rounded up could leave that level unused.
    """
    scale = extreme * -(0.5 ** (bits - 1))
    if group_size == GGUF_GROUP_SIZE:
        scale = scale.clamp(-_FLOAT16_LIMIT, _FLOAT16_LIMIT).bfloat16().float()
        scale = (scale / _FLOAT16_STEP).round() * _FLOAT16_STEP
    return scale.bfloat16().float() + 0.0  # no -0


def round_groups(
    x: Tensor, bits: int, group_size: int | None, noise: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the levels of a matrix as [rows, groups, size], and scales as [rows, groups, 1].

    A NaN or infinity makes its group's scale NaN.
    """
    cols, half = x.shape[1], 2 ** (bits - 1)
    size = min(group_size or cols, cols)

    def grouped(matrix: Tensor) -> Tensor:
        padded = F.pad(matrix, (0, -cols % size)) if cols % size else matrix
        return padded.unflatten(1, (-1, size))

    groups = grouped(x.float())
    extreme = groups.gather(2, groups.abs().max(2, keepdim=True).indices)
    scale = torch.where(extreme.isfinite(), scale_for(extreme, bits, group_size), torch.nan)
    levels = groups / torch.where(scale == 0, 1, scale)
    if noise is not None:
        levels += grouped(dither(noise))
    return levels.round_().clamp_(-half, half - 1), scale


def full_range_fake_quantize(
    x: Tensor,
    bits: int | Tensor,
    group_size: int | None,
    mask: Tensor | None,
    noise: Tensor | None = None,
) -> Tensor:
    """Quantize and decode x. A bit width of 0 only masks it. Only this backend takes `noise`."""
    kept = x if mask is None else apply_mask(x, mask)
    if not (bits := read_scalar(bits)):
        return kept.clone(memory_format=torch.contiguous_format)
    levels, scale = round_groups(kept, bits, group_size, noise)
    rounded = saturate(levels.mul_(scale), x.dtype).flatten(1)[:, : x.shape[1]]
    return rounded.contiguous() if mask is None else apply_mask(rounded, mask)


def full_range_quantize(
    x: Tensor, bits: int, group_size: int | None, mask: Tensor | None, noise: Tensor | None = None
) -> Matrix:
    """Return the codes and scales of a finite matrix. Only this backend takes `noise`."""
    levels, scale = round_groups(
        x if mask is None else apply_mask(x, mask), bits, group_size, noise
    )
    rows, cols = x.shape
    codes = levels.add_(2 ** (bits - 1)).to(torch.uint8).flatten(1)[:, :cols].contiguous()
    encoding = Encoding(rows, cols, x.dtype, bits, levels.shape[2])
    return Matrix(encoding, codes, scale.squeeze(2).bfloat16().contiguous())
