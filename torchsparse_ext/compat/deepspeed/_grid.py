"""DeepSpeed's grid for weights, and the way that its layers apply it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...formats import Encoding, Matrix
from ...ops._apply_mask import apply_mask
from ...ops._deepspeed_fake_quantize import deepspeed_fake_quantize, round_groups, scheme_for
from ...quantization import Grid, Submatrix, WeightQuantizer

MAX_BITS = 32


@dataclass(frozen=True)
class WeightGrid(Grid):
    """`groups` is how many groups a weight has, which may straddle its rows; None is one a row."""

    groups: int | None = None

    def check(self, where: str, bits: Any) -> None:
        if type(bits) is not int or not 1 <= bits <= MAX_BITS:
            raise ValueError(
                f"{where}: bits must be a whole number from 1 to {MAX_BITS}, found {bits!r}."
            )
        if bits < 3 and not self.symmetric:
            raise ValueError(f"{where}: {bits}-bit weights need symmetric quantization.")

    def fake_quantize(
        self, weight: Tensor, bits: Tensor | int, mask: Tensor | None, noise: Tensor | None
    ) -> Tensor:
        groups = self.groups or weight.shape[:-1].numel()
        return apply_mask(
            deepspeed_fake_quantize(weight, bits, groups, self.symmetric, noise), mask
        )

    def round_rows(
        self, weight: Tensor, bits: int, noise: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the quantized weight, and its scales as [rows, 1] if no row has more than one."""
        rows, groups = len(weight), self.groups or len(weight)
        scheme = scheme_for(bits, self.symmetric)
        rounded, scales = round_groups(weight, scheme, bits, groups, noise=noise)
        return rounded, None if rows % groups else scales.repeat_interleave(rows // groups, 0)


class QuantizeThenMask(WeightQuantizer):
    """Quantizes the whole weight, pruned entries included, and only then applies the masks."""

    grid: WeightGrid

    @property
    def is_rowwise(self) -> bool:
        return super().is_rowwise and self.grid.groups is None

    def quantize_layer(
        self, weight: Tensor, mask: Tensor | None, columns: Tensor | None, order: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        rounded = self.quantize(weight, None)
        return rounded, apply_mask(rounded, mask)

    def encode(self, weight: Tensor, mask: Tensor | None, remaining: Submatrix) -> Matrix:
        """Split each float32 scale into a power of two, which bfloat16 holds, and a row factor."""
        bits, symmetric = int(self.bits), self.grid.symmetric
        weight, scales = self.grid.round_rows(weight, bits, self.noise)
        weight = remaining.of(apply_mask(weight, mask))
        if scales is None or bits > 8:
            return Matrix.of_floats(weight)
        scales = Submatrix(remaining.rows).of(torch.where(scales > 0, scales, 1).to(weight.device))
        powers = (scales.view(torch.int32) & 0x7F800000).view(torch.float32)
        rows, cols = weight.shape
        encoding = Encoding(rows, cols, weight.dtype, bits, cols, symmetric)
        levels, top = (weight / scales).round(), 2 ** max(bits, 2) - 1
        zero_points = None if symmetric else -levels.amin(1, keepdim=True).clamp(max=0)
        codes = levels + (encoding.zero_code or 0 if zero_points is None else zero_points)
        return Matrix(
            encoding,
            codes.clamp(0, top).to(torch.uint8).contiguous(),
            powers.bfloat16(),
            None if zero_points is None else zero_points.clamp(max=top).to(torch.uint8),
            row_factors=(scales / powers).flatten(),
        )
