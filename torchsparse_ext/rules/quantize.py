"""The weight quantization rule."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ..errors import located
from ..nn import SparseLayer
from ..quantization import DefaultGrid, Grid, Quantization
from ..schedule import Schedule, Timeline
from .base import Rule, Targets


@dataclass(frozen=True)
class Quantize(Rule):
    """Rounds the weights of `targets` to `bits`, in groups of `group_size` along the inputs."""

    slot = "quantization"
    targets: Targets
    bits: int
    _: KW_ONLY
    group_size: int | None = 128
    symmetric: bool = True
    rounding: str = "nearest"
    grid: Grid | None = None
    schedule: Schedule | None = None
    exclude: Targets = ()

    def __post_init__(self) -> None:
        with located(str(self)):
            self._check_common()
            if self.rounding != "nearest":
                raise ValueError(f"unknown rounding {self.rounding!r}; use 'nearest'")
            if not isinstance(self.grid, Grid | None):
                raise ValueError(f"{self.grid!r} is not a grid; leave it out for the default one")
        self._grid.check(str(self), self.bits)
        initial = self._initial
        if initial is not None and not (
            isinstance(initial, int | float) and self.bits <= initial <= 8
        ):
            raise ValueError(
                f"{self}: initial must be from {self.bits} to 8 bits, found {initial!r}."
            )

    @property
    def _grid(self) -> Grid:
        return self.grid or DefaultGrid(self.group_size, self.symmetric)

    def new_transform(self, matrix: Tensor, previous: Any, index: int) -> Quantization:
        return Quantization(matrix.device, self._grid, self.bits)

    def value(self, timeline: Timeline, step: int) -> int:
        bits = timeline.value(step, self._initial or 8, self.bits)
        return 0 if bits is None else math.ceil(bits - 1e-9)

    def apply(self, layers: Sequence[SparseLayer], value: int) -> None:
        for layer in layers:
            if layer.quantization is not None:
                layer.quantization.bits.fill_(value)

    def shortfall(self, layers: Sequence[SparseLayer]) -> str | None:
        bits = layers[0].current_bits
        if bits == self.bits:
            return None
        return f"{f'{bits} bits' if bits else 'no quantization'}, short of {self.bits} bits"
