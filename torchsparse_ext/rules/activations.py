"""The activation quantization rule."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ..backends.scalars import write_scalar_
from ..nn import SparseLayer
from ..quantization import ActivationQuantizer, Grid
from ..quantization.activations import activation_grid
from ..utils.errors import check_flag, located
from ..utils.targets import Targets
from .bits import BitsRule
from .schedule import Schedule, Timeline


@dataclass(frozen=True)
class QuantizeActivations(BitsRule):
    """Quantizes the inputs of `targets` to `bits`, each token (or image) over its own range.

    With `static`, a layer has one range instead: a moving average of its inputs' extremes.
    """

    slot, acts_on_inputs = "activation_quantizer", True
    targets: Targets
    bits: int = 8
    _: KW_ONLY
    static: bool = False
    symmetric: bool = True
    grid: Any = None
    schedule: Schedule | None = None
    exclude: Targets = ()

    def __post_init__(self) -> None:
        with located(str(self)):
            self._check_common()
            check_flag("static", self.static)
            self._parse_grid()
        self._check_initial()

    def new_transform(
        self, matrix: Tensor, previous: ActivationQuantizer | None, index: int
    ) -> ActivationQuantizer:
        quantizer = ActivationQuantizer(matrix.device, self._parse_grid(), self.bits, self.static)
        if previous is not None and previous.settings() == quantizer.settings():
            quantizer.load_state_dict(previous.state_dict())
        return quantizer

    def value(self, timeline: Timeline, step: int) -> int:
        return self._bits_at(timeline, step)

    def apply(self, layers: Sequence[SparseLayer], value: int) -> None:
        for quantizer in self._transforms_of(layers):
            write_scalar_(quantizer.bits, value)

    def _parse_grid(self) -> Grid:
        grid = "default" if self.grid is None else self.grid
        return activation_grid(grid, self.bits, self.symmetric, self.static)
