"""The weight quantization rule."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..calibration.jobs import Jobs
from ..nn import SparseLayer
from ..quantization import GRIDS, ROUNDINGS, CalibratedRounding, Grid, WeightQuantizer
from ..quantization.roundings import NoiseRounding
from ..utils.errors import located
from ..utils.targets import Targets
from .bits import BitsRule
from .schedule import Schedule, Timeline, check_time, needs_total_steps, to_steps


class BitWidth(NamedTuple):
    """What the schedule asks for at `step`, which also seeds the rounding's noise."""

    bits: int
    float_share: float
    step: int


@dataclass(frozen=True)
class Quantize(BitsRule):
    """Quantizes the weights of `targets` to `bits`, in groups of `group_size` along the inputs.

    Symmetric, 2 bits are ternary and 1 bit is binary, but `grid="full_range"` uses all 2^bits
    codes. With `blend` (steps, or a share of `total_steps`), each new bit width fades in from the
    float weight over that long. `rounding` is "nearest" or "stochastic"; or "gptq" or "refit",
    which take effect only in `Compressor.calibrate`.
    """

    slot = "quantization"

    targets: Targets
    bits: int
    _: KW_ONLY
    group_size: int | None = 128
    symmetric: bool = True
    rounding: Any = "nearest"
    grid: Any = None
    blend: int | float = 0
    schedule: Schedule | None = None
    exclude: Targets = ()

    def __post_init__(self) -> None:
        with located(str(self)):
            self._check_common()
            check_time("blend", self.blend)
            grid, rounding = self._grid, ROUNDINGS.parse(self.rounding)
        grid.check(str(self), self.bits)
        self._check_initial()
        with located(str(self)):
            rounding.check(grid, self.bits)
            if self.needs_data and self.blend:
                raise ValueError(
                    f"rounding {rounding.name!r} moves the weights onto the grid at once; leave "
                    "out blend, or use rounding='nearest'"
                )

    @property
    def needs_total_steps(self) -> bool:
        return super().needs_total_steps or needs_total_steps(self.blend)

    @property
    def needs_data(self) -> bool:
        return isinstance(ROUNDINGS.parse(self.rounding), CalibratedRounding)

    def add_jobs(self, jobs: Jobs, layers: Sequence[nn.Module], value: BitWidth) -> None:
        if value.bits:
            jobs.of(layers).bits = value.bits

    def has_acted(self, layers: Sequence[SparseLayer]) -> bool:
        return not self.needs_data or all(layer.current_bits for layer in layers)

    def new_transform(self, matrix: Tensor, previous: Any, index: int) -> WeightQuantizer:
        quantizer = WeightQuantizer(matrix, self._grid, self.bits, self.rounding, self.blend > 0)
        if self.needs_data:  # it is off until calibrated, unless it continues a loaded run
            continues = previous is not None and previous.settings() == quantizer.settings()
            quantizer.set_(int(previous.bits) if continues else 0)
        return quantizer

    def updates_at(self, timeline: Timeline, step: int) -> bool:
        has_noise = isinstance(ROUNDINGS.parse(self.rounding), NoiseRounding)
        fades = step <= timeline.end + to_steps(self.blend, timeline.total_steps)
        return step >= timeline.start and (fades or has_noise)

    def value(self, timeline: Timeline, step: int) -> BitWidth:
        bits, fade = self._bits_at(timeline, step), to_steps(self.blend, timeline.total_steps)
        if not bits or not fade:
            return BitWidth(bits, 0.0, step)
        # Find the first step at this bit width by bisection, since bit widths only fall.
        early, late = timeline.start, step
        while early < late:
            middle = (early + late) // 2
            is_reached = self._bits_at(timeline, middle) == bits
            early, late = (early, middle) if is_reached else (middle + 1, late)
        return BitWidth(bits, max(0.0, 1 - (step - late) / fade), step)

    def apply(self, layers: Sequence[SparseLayer], value: BitWidth) -> None:
        if self.needs_data:
            return
        for index, quantizer in enumerate(self._transforms_of(layers)):
            quantizer.set_(value.bits, value.float_share, seed=value.step * len(layers) + index)

    def shortfall(self, layers: Sequence[SparseLayer]) -> str | None:
        quantizer = self._transforms_of(layers)[0]
        if quantizer.is_blending:
            return f"{float(quantizer.float_share):.0%} of the float weight still blended in"
        return super().shortfall(layers)

    @property
    def _grid(self) -> Grid:
        grid = "default" if self.grid is None else self.grid
        return GRIDS.parse(grid, group_size=self.group_size, symmetric=self.symmetric)
