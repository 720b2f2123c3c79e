"""Rounding of a layer's input, whose features lie along the last dimension."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..backends.reference.fake_quantize import divide, round_scale_up
from ..formats.matrix import GridParams, saturate
from ..ops._fake_quantize import fake_quantize, scheduled_fake_quantize
from ..ops._straight_through import straight_through
from ..transform import Transform, count_from_tensor
from ..utils.errors import check_flag, check_number
from .grids.deepspeed import Scheme, round_groups

GRIDS = ("default", "deepspeed")
RANGE_MOMENTUM = 0.95


def check_activation_grid(bits: Any, symmetric: Any, grid: Any = "default") -> None:
    if type(bits) is not int or not 2 <= bits <= 8:
        raise ValueError(f"bits must be a whole number from 2 to 8, found {bits!r}")
    check_flag("symmetric", symmetric)
    if grid not in GRIDS:
        raise ValueError(f"unknown grid {grid!r} for activations")


def _checked_range(bounds: Any) -> tuple[float, float]:
    is_pair = isinstance(bounds, list | tuple) and len(bounds) == 2
    for end in bounds if is_pair else ():
        check_number("the range of its input", end, -3.4e38, 3.4e38)
    if not is_pair or bounds[0] > bounds[1]:
        raise ValueError(f"the range of its input must be [low, high], found {bounds}")
    return float(bounds[0]), float(bounds[1])


def static_grid(bounds: Tensor, bits: int | Tensor, symmetric: bool) -> tuple[Tensor, ...]:
    """The default grid's scale for the range `bounds`, and its lowest and highest level."""
    low, high = bounds[0].clamp(max=0), bounds[1].clamp(min=0)
    top = torch.ones_like(low) * (((1 << bits) >> int(symmetric)) - 1)
    if symmetric:
        return round_scale_up(divide(torch.maximum(-low, high), top)), -top, top
    scale = round_scale_up(divide(high - low, top))
    zero = divide(-low, scale).round().clamp(max=top)
    return scale, -zero, top - zero


def _quantize(
    x: Tensor, bits: int | Tensor, symmetric: bool, bounds: Tensor | None, grid: str
) -> Tensor:
    """Over the range `bounds`, or else over each token's own. At 0 bits it changes nothing."""
    if grid == "default" and bounds is None:
        if isinstance(bits, Tensor):
            return scheduled_fake_quantize(x, bits, None, symmetric, None)
        return fake_quantize(x, bits, None, symmetric=symmetric)
    if x.numel() == 0:
        return x
    values = x.detach()
    if grid == "deepspeed":
        scheme: Scheme = "symmetric" if symmetric else "asymmetric"
        groups = math.prod(x.shape[:-1]) if bounds is None else 1
        ends = None if bounds is None else (bounds[0], bounds[1])
        rounded = round_groups(values, scheme, bits, groups, ends)[0]
    else:
        assert bounds is not None
        scale, lowest, highest = static_grid(bounds, bits, symmetric)
        levels = divide(values.float(), scale).round().clamp(lowest, highest)
        rounded = torch.where(scale > 0, saturate(levels * scale, x.dtype), values)
    if isinstance(bits, Tensor):
        rounded = torch.where(bits > 0, rounded, values)
    return straight_through(rounded, x)


@dataclass(frozen=True)
class InputGrid:
    """How a packed layer rounds its input: over the fixed `range`, or else over each token's own.

    On the default grid, a token is rounded as `ops.fake_quantize(x, bits, None)` does it, and a
    fixed range as `static_grid` says.
    """

    bits: int
    symmetric: bool
    range: tuple[float, float] | None = None
    grid: str = "default"

    def __post_init__(self) -> None:
        vars(self)["rounding"] = self._as_rounding()  # now, since a compiled call could not

    if TYPE_CHECKING:

        @property
        def rounding(self) -> GridParams | None:
            """The same for the kernels, if they have this grid."""

    def _as_rounding(self) -> GridParams | None:
        if self.grid != "default":
            return None
        if self.range is None:
            return GridParams(self.bits, self.symmetric)
        bounds = torch.tensor(self.range, dtype=torch.float32, device="cpu")
        scale, lowest, _ = map(float, static_grid(bounds, self.bits, self.symmetric))
        zero_point = int(self.symmetric - lowest)
        return GridParams(self.bits, self.symmetric, scale, zero_point) if scale else None

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype is torch.float64:  # every grid is defined in float32
            return self(x.float()).double()
        # Filled in place: a copy from the host would stall a GPU, and cannot be captured.
        ends = [x.new_full((), end, dtype=torch.float32) for end in self.range or ()]
        bounds = torch.stack(ends) if ends else None
        return _quantize(x, self.bits, self.symmetric, bounds, self.grid)

    @staticmethod
    def from_json(saved: Mapping[str, Any]) -> "InputGrid":
        given = {"grid": "default", **saved}
        if odd := given.keys() ^ {field.name for field in fields(InputGrid)}:
            raise ValueError(f"its input grid has a missing or unknown field ({min(odd)!r})")
        check_activation_grid(given["bits"], given["symmetric"], given["grid"])
        bounds = None if given["range"] is None else _checked_range(given["range"])
        return InputGrid(given["bits"], given["symmetric"], bounds, given["grid"])


class ActivationQuantizer(Transform):
    """A training layer's. `bits` is 0 until a schedule starts.

    A static one only notes, in `seen`, the extremes of its inputs in training. `commit_` moves the
    range towards them between steps, so a recomputed forward pass finds the range that it had.
    """

    bits: Tensor
    range: Tensor
    seen: Tensor

    def __init__(
        self,
        device: torch.device,
        target_bits: int,
        symmetric: bool,
        static: bool,
        grid: str = "default",
    ) -> None:
        super().__init__()
        self.target_bits, self.symmetric, self.static = target_bits, symmetric, static
        self.grid = grid
        # While it is calibrated it rounds nothing, and this picks what it sees of an input.
        self.calibrating_on: Callable[[Tensor], Tensor] | None = None
        with torch.inference_mode(False):
            self.register_buffer("bits", torch.tensor(target_bits, device=device))
            if static:
                self._register_range(device)

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "bits": self.target_bits,
            "symmetric": self.symmetric,
            "static": self.static,
        }
        return settings if self.grid == "default" else settings | {"grid": self.grid}

    def quantize(self, x: Tensor) -> Tensor:
        if self.calibrating_on is not None:
            self._observe(self.calibrating_on(x))
            return x
        if self.training:
            self._observe(x)
        return _quantize(x, self.bits, self.symmetric, self.bounds(), self.grid)

    def bounds(self) -> Tensor | None:
        """The static range in use: what has been seen, until there is one; zeros before that."""
        if not self.static:
            return None
        seen = torch.where(self.seen[0] <= self.seen[1], self.seen, 0)
        return torch.where(self.range[0] < self.range[1], self.range, seen)

    @property
    def lacks_range(self) -> bool:
        return self.static and bool(self.seen[0] > self.seen[1]) and not self.range.any()

    def commit_(self) -> None:
        if (bounds := self.bounds()) is not None:
            moved = bounds.lerp(self.seen, 1 - RANGE_MOMENTUM)
            self.range.copy_(torch.where(self.seen[0] <= self.seen[1], moved, bounds))
            self._forget_seen()

    def restart_(self, matrix: Tensor) -> None:
        self.forget_range_()

    def reset_(self) -> None:
        self.bits.fill_(self.target_bits)
        self.forget_range_()

    def forget_range_(self) -> None:
        if self.static:
            self.range.zero_()
            self._forget_seen()

    def fixed(self) -> InputGrid | None:
        """As it stands now, for a packed layer; None while it is off."""
        if not self.enabled or not (bits := int(self.bits)):
            return None
        bounds = self.bounds()
        ends = None if bounds is None else (float(bounds[0]), float(bounds[1]))
        return InputGrid(bits, self.symmetric, ends, self.grid)

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state)
        if "bits" in state and (bits := count_from_tensor("its input's width", state["bits"])):
            check_activation_grid(bits, self.symmetric)
        for name in ("range", "seen"):
            if name in state and state[name].shape == (2,):
                ends = state[name].tolist()
                if name == "range" or ends != [math.inf, -math.inf]:
                    _checked_range(ends)

    def _register_range(self, device: torch.device) -> None:
        for name in ("range", "seen"):
            self.register_buffer(name, torch.zeros(2, dtype=torch.float32, device=device))
        self._forget_seen()

    def _forget_seen(self) -> None:
        self.seen[0], self.seen[1] = math.inf, -math.inf

    def _observe(self, x: Tensor) -> None:
        if self.static and x.numel():
            self._note_(torch.stack(x.detach().aminmax()).float())

    def _note_(self, extremes: Tensor) -> None:
        wider = torch.stack([extremes[0].minimum(self.seen[0]), extremes[1].maximum(self.seen[1])])
        self.seen.copy_(torch.where(extremes.isfinite().all(), wider, self.seen))


def share_extremes_(
    quantizers: Sequence[ActivationQuantizer], max_: Callable[[Tensor], Tensor]
) -> None:
    """Each has then seen what it has on any rank. `max_` takes the maximum over the ranks."""
    if static := [quantizer for quantizer in quantizers if quantizer.static]:
        signs = static[0].seen.new_tensor([-1, 1])
        widest = max_(torch.stack([quantizer.seen for quantizer in static]) * signs) * signs
        for quantizer, extremes in zip(static, widest, strict=True):
            quantizer.seen.copy_(extremes)
