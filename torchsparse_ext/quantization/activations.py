"""Quantization of a layer's input, whose features lie along the last dimension."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.scalars import note_scalar, write_scalar_
from ..distributed.data_parallel import original_of
from ..transform import Serialized, Transform, count_from_tensor
from ..utils.errors import check_flag, check_number
from .grids import GRIDS, Grid

RANGE_MOMENTUM = 0.95
_FROM_REPLICAS = "_seen_by_replicas"


def activation_grid(grid: Any, bits: Any, symmetric: Any, static: bool) -> Grid:
    """Return the grid that a rule or a file describes, or raise if activations cannot use it."""
    if type(bits) is not int or not 2 <= bits <= 8:
        raise ValueError(f"bits must be a whole number from 2 to 8, found {bits!r}")
    check_flag("symmetric", symmetric)
    found = GRIDS.parse(grid, symmetric=symmetric)
    if found.group_size is not None:
        raise ValueError("activations have one group for each token; leave group_size out")
    if static and not found.has_static_range:
        raise ValueError(f"grid {found.name!r} has no static range; use static=False")
    return found


def _checked_range(bounds: Any) -> tuple[float, float]:
    is_pair = isinstance(bounds, list | tuple) and len(bounds) == 2
    for end in bounds if is_pair else ():
        check_number("the range of its input", end, -3.4e38, 3.4e38)
    if not is_pair or bounds[0] > bounds[1]:
        raise ValueError(f"the range of its input must be [low, high], found {bounds}")
    return float(bounds[0]), float(bounds[1])


class InputGrid:
    """Quantizes a packed layer's input, over the fixed `range` or else over each token's own."""

    def __init__(self, bits: int, grid: Grid, range: tuple[float, float] | None = None) -> None:
        self.bits, self.grid, self.range = bits, grid, range
        bounds = range and torch.tensor(range, dtype=torch.float32, device="cpu")
        self.params = grid.kernel_params(bits, bounds)  # now, since a compiled call could not

    def __setstate__(self, state: dict[str, Any]) -> None:
        grid = GRIDS.parse(state["grid"], symmetric=state.get("symmetric"))  # 0.1.0 pickled a name
        InputGrid.__init__(self, state["bits"], grid, state["range"])

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype is torch.float64:  # every grid is defined in float32
            return self(x.float()).double()
        # Filled in place: a copy from the host would stall a GPU, and cannot be captured.
        ends = [x.new_full((), end, dtype=torch.float32) for end in self.range or ()]
        return self.grid.quantize_activations(x, self.bits, torch.stack(ends) if ends else None)

    def to_json(self) -> dict[str, Any]:
        symmetric, grid = self.grid.symmetric, self.grid.settings().get("grid", "default")
        return {"bits": self.bits, "symmetric": symmetric, "range": self.range, "grid": grid}

    @staticmethod
    def from_json(saved: Mapping[str, Any]) -> "InputGrid":
        given = {"grid": "default", **saved}
        if odd := given.keys() ^ {"bits", "symmetric", "range", "grid"}:
            raise ValueError(f"its input grid has a missing or unknown field ({min(odd)!r})")
        is_static = given["range"] is not None
        grid = activation_grid(given["grid"], given["bits"], given["symmetric"], is_static)
        return InputGrid(given["bits"], grid, _checked_range(given["range"]) if is_static else None)


class ActivationQuantizer(Transform):
    """Quantizes a training layer's input. `bits` is 0 until a schedule starts.

    With `static`, a forward pass only records its input's extremes, in `seen`. `commit_` moves the
    range towards them between steps, so that a recomputed forward pass finds the same range.
    """

    bits: Tensor
    range: Tensor
    seen: Tensor

    def __init__(self, device: torch.device, grid: Grid, target_bits: int, static: bool) -> None:
        super().__init__()
        self.grid, self.target_bits, self.static = grid, target_bits, static
        # Set during calibration, when nothing is quantized: it selects the tokens to observe.
        self.calibrating_on: Callable[[Tensor], Tensor] | None = None
        with torch.inference_mode(False):
            self.register_buffer("bits", torch.tensor(target_bits, device=device))
            if static:
                self._register_range(device)
        note_scalar(self.bits, target_bits)

    def __setstate__(self, state: dict[str, Any]) -> None:
        grid = GRIDS.parse(state["grid"], symmetric=state.get("symmetric"))  # 0.1.0 pickled a name
        super().__setstate__(state | {"grid": grid})

    def settings(self) -> dict[str, Any]:
        own = {"bits": self.target_bits, "symmetric": self.grid.symmetric, "static": self.static}
        return own | {key: value for key, value in self.grid.settings().items() if key == "grid"}

    def serialize(self, names: Mapping[nn.Module, str]) -> Serialized:
        GRIDS.check_saveable(self.grid)
        return super().serialize(names)

    def quantize(self, x: Tensor) -> Tensor:
        if self.calibrating_on is not None:
            self._observe(self.calibrating_on(x))
            return x
        if self.training:
            self._observe(x)
        return self.grid.quantize_activations(x, self.bits, self.bounds())

    def quantize_heads(self, x: Tensor, kept: Tensor) -> Tensor:
        """Quantize the `kept` features. Pruned heads pass unchanged, for their scores' gradient."""
        return torch.where(kept, self.quantize(torch.where(kept, x, 0)), x)

    def bounds(self) -> Tensor | None:
        """Return the static range. Until one is set, it is the extremes seen so far, or zeros."""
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
        write_scalar_(self.bits, self.target_bits)
        self.forget_range_()

    def forget_range_(self) -> None:
        if self.static:
            self.range.zero_()
            self._forget_seen()

    def frozen(self) -> InputGrid | None:
        """Return the current bit width and range, for a packed layer; None while it is off."""
        if not self.enabled or not (bits := int(self.bits)):
            return None
        self.gather_extremes_()
        bounds = self.bounds()
        ends = None if bounds is None else (float(bounds[0]), float(bounds[1]))
        return InputGrid(bits, self.grid, ends)

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state)
        if "bits" in state and (bits := count_from_tensor("its input's bit width", state["bits"])):
            activation_grid(self.grid, bits, self.grid.symmetric, self.static)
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
        self.seen.fill_(math.inf)[1:].neg_()  # assigning a number would wait for a GPU

    def _observe(self, x: Tensor) -> None:
        if self.static and x.numel():
            self._record_extremes_(torch.stack(x.detach().aminmax()).float())

    def _record_extremes_(self, extremes: Tensor) -> None:
        wider = torch.stack([extremes[0].minimum(self.seen[0]), extremes[1].maximum(self.seen[1])])
        self.seen.copy_(torch.where(extremes.isfinite().all(), wider, self.seen))
        if (original := original_of(self)).seen.device != extremes.device:
            vars(original).setdefault(_FROM_REPLICAS, []).append(extremes)

    def gather_extremes_(self) -> None:
        """Take in what `nn.DataParallel`'s replicas on other devices have seen."""
        for extremes in vars(self).pop(_FROM_REPLICAS, ()):
            self._record_extremes_(extremes.to(self.seen.device))

    def _replicate_for_data_parallel(self) -> Any:
        self.gather_extremes_()  # so that they do not pile up while nothing steps
        return super()._replicate_for_data_parallel()


def share_extremes_(
    quantizers: Sequence[ActivationQuantizer], max_: Callable[[Tensor], Tensor]
) -> None:
    """Widen each quantizer's extremes to those of all ranks, over which `max_` reduces."""
    if static := [quantizer for quantizer in quantizers if quantizer.static]:
        signs = static[0].seen.new_tensor([-1, 1])
        widest = max_(torch.stack([q.seen.to(signs.device) for q in static]) * signs) * signs
        for quantizer, extremes in zip(static, widest, strict=True):
            quantizer.seen.copy_(extremes)
