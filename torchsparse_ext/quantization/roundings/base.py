"""What the weight quantizer and calibration ask of a rounding."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ...least_squares.moments import Regression
from ...utils.registry import Registry
from ..grids import Grid


@dataclass(frozen=True)
class Rounding:
    """Holds only options, as dataclass fields with values that JSON can hold."""

    name: ClassVar[str]

    def check(self, grid: Grid, bits: int) -> None:
        """Raise a ValueError if this rounding has no meaning on `grid` at `bits`."""


ROUNDINGS: Registry[Rounding] = Registry("rounding", Rounding)


@ROUNDINGS.register
class Nearest(Rounding):
    """What a grid does by itself."""

    name = "nearest"


class NoiseRounding(Rounding, ABC):
    """Shifts each weight by less than half a step before it is rounded to nearest."""

    @abstractmethod
    def draw_(self, noise: Tensor, generator: torch.Generator) -> Tensor:
        """Fill the uint8 `noise` for one optimizer step, and return it. 0 to 255 is -0.5 to 0.5."""

    def check(self, grid: Grid, bits: int) -> None:
        if not grid.takes_noise:
            raise ValueError(f"grid {grid.name!r} only rounds to nearest; use rounding='nearest'")
        if grid.keeps_signs(bits):
            raise ValueError(
                "ternary and binary weights are chosen by sign, not rounded; use "
                "rounding='nearest', or 3 bits or more"
            )


class CalibratedRounding(Rounding, ABC):
    """Moves the raw weights onto the grid once, in `calibrate`.

    From then on they are rounded to nearest, so files need not name this rounding.
    """

    needs_targets: ClassVar[bool] = False  # whether `data.cross` aims at the original's outputs
    needs_sensitivity: ClassVar[bool] = False  # whether tokens count by their effect on the output

    @abstractmethod
    def solve(
        self, weight: Tensor, mask: Tensor, data: Regression | None, grid: Grid, bits: int
    ) -> Tensor:
        """Return new float32 [outputs, inputs] weights, which `grid` rounds to the chosen values.

        `weight` is zero outside `mask`. `data` is None where no batch tells anything of the inputs.
        """
