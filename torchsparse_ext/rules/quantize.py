"""The weight quantization rule."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..calibration.jobs import Jobs
from ..nn import SparseLayer
from ..quantization import DefaultGrid, Grid, WeightQuantizer
from ..utils.errors import located
from ..utils.targets import Targets
from .bits import BitsRule
from .schedule import Schedule, Timeline, check_time, needs_total_steps, to_steps

ROUNDINGS = ("nearest", "stochastic", "gptq")


class BitWidth(NamedTuple):
    bits: int
    float_share: float
    step: int


@dataclass(frozen=True)
class Quantize(BitsRule):
    """Rounds the weights of `targets` to `bits`, in groups of `group_size` along the inputs.

    Symmetric, 2 bits are ternary and 1 bit is binary. With `blend` (steps, or a share of
    `total_steps`), each new width fades in from the float weight over that long. `rounding` is
    "nearest", "stochastic", or "gptq", under which the width moves in `Compressor.calibrate`.
    """

    targets: Targets
    bits: int
    _: KW_ONLY
    group_size: int | None = 128
    symmetric: bool = True
    rounding: str = "nearest"
    grid: Grid | None = None
    blend: int | float = 0
    schedule: Schedule | None = None
    exclude: Targets = ()

    def __post_init__(self) -> None:
        with located(str(self)):
            self._check_common()
            check_time("blend", self.blend)
            if self.rounding not in ROUNDINGS:
                raise ValueError(
                    f"unknown rounding {self.rounding!r}; choose from {', '.join(ROUNDINGS)}"
                )
            if not isinstance(self.grid, Grid | None):
                raise ValueError(f"{self.grid!r} is not a grid; leave it out for the default one")
        self._grid.check(str(self), self.bits)
        self._check_initial()
        if self.needs_data and (self.blend or not isinstance(self._grid, DefaultGrid)):
            raise ValueError(
                f"{self}: rounding 'gptq' moves the weights onto the default grid at once; leave "
                "out blend and grid, or use rounding='nearest'."
            )
        if self._is_stochastic and self.symmetric and self.bits < 3:
            raise ValueError(
                f"{self}: ternary and binary weights are chosen by sign, not rounded; "
                "use rounding='nearest', or 3 bits or more."
            )

    @property
    def slot(self) -> str:
        return "quantization"

    @property
    def needs_total_steps(self) -> bool:
        return super().needs_total_steps or needs_total_steps(self.blend)

    @property
    def needs_data(self) -> bool:
        return self.rounding == "gptq"

    def add_jobs(self, jobs: Jobs, layers: Sequence[nn.Module], value: BitWidth) -> None:
        if value.bits:
            jobs.of(layers).bits = value.bits

    def has_acted(self, layers: Sequence[SparseLayer]) -> bool:
        return not self.needs_data or all(layer.current_bits for layer in layers)

    def new_transform(self, matrix: Tensor, previous: Any, index: int) -> WeightQuantizer:
        options = {"stochastic": self._is_stochastic, "blends": self.blend > 0}
        quantization = WeightQuantizer(matrix, self._grid, self.bits, **options)
        if self.needs_data:  # it is off until calibrated, unless it goes on from a loaded run
            goes_on = previous is not None and previous.settings() == quantization.settings()
            quantization.set_(int(previous.bits) if goes_on else 0)
        return quantization

    def updates_at(self, timeline: Timeline, step: int) -> bool:
        fades = step <= timeline.end + to_steps(self.blend, timeline.total_steps)
        return step >= timeline.start and (fades or self._is_stochastic)

    def value(self, timeline: Timeline, step: int) -> BitWidth:
        bits, fade = self._bits_at(timeline, step), to_steps(self.blend, timeline.total_steps)
        if not bits or not fade:
            return BitWidth(bits, 0.0, step)
        # The first step at this width, by bisection: widths only fall.
        early, late = timeline.start, step
        while early < late:
            middle = (early + late) // 2
            early, late = (
                (early, middle) if self._bits_at(timeline, middle) == bits else (middle + 1, late)
            )
        return BitWidth(bits, max(0.0, 1 - (step - late) / fade), step)

    def apply(self, layers: Sequence[SparseLayer], value: BitWidth) -> None:
        if self.needs_data:
            return
        for index, quantization in enumerate(self._transforms_of(layers)):
            quantization.set_(value.bits, value.float_share, seed=value.step * len(layers) + index)

    def stands_at(self, layers: Sequence[SparseLayer], value: BitWidth) -> bool:
        return False  # applying it again changes nothing

    def shortfall(self, layers: Sequence[SparseLayer]) -> str | None:
        quantization = self._transforms_of(layers)[0]
        if quantization.is_blending:
            return f"{float(quantization.float_share):.0%} of the float weight still blended in"
        return super().shortfall(layers)

    @property
    def _grid(self) -> Grid:
        return self.grid or DefaultGrid(self.group_size, self.symmetric)

    @property
    def _is_stochastic(self) -> bool:
        return self.rounding == "stochastic"
