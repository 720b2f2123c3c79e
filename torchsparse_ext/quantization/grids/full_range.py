"""A symmetric grid that uses all of its codes. At 4 bits in groups of 32 it is GGUF's Q4_0."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...formats import Matrix
from ...ops._full_range_fake_quantize import full_range_fake_quantize, full_range_quantize
from .base import GRIDS, Grid


@GRIDS.register
@dataclass(frozen=True)
class FullRangeGrid(Grid):
    """Levels from -2^(bits-1) to 2^(bits-1) - 1. A signed scale gives the extreme the lowest."""

    name = "full_range"
    takes_noise = True

    def __post_init__(self) -> None:
        if self.symmetric is False:
            raise ValueError(
                "grid 'full_range' has no zero point; leave out symmetric=False, or leave out grid"
            )

    def check(self, where: str, bits: Any) -> None:
        super().check(where, bits)
        if bits < 2:
            raise ValueError(
                f"{where}: grid 'full_range' needs 2 bits or more; for binary weights, leave out "
                "grid."
            )

    def keeps_signs(self, bits: int) -> bool:
        return False

    def encode(
        self, weight: Tensor, bits: int, mask: Tensor | None, noise: Tensor | None
    ) -> Matrix:
        return full_range_quantize(weight, bits, self.group_size, noise, mask)

    def fake_quantize(
        self, weight: Tensor, bits: Tensor | int, mask: Tensor | None, noise: Tensor | None
    ) -> Tensor:
        if type(self) is not FullRangeGrid:  # a subclass may encode differently
            return super().fake_quantize(weight, bits, mask, noise)
        width = bits if isinstance(bits, Tensor) else torch.full((), bits, device="cpu")
        return full_range_fake_quantize(weight, width, self.group_size, noise, mask)
