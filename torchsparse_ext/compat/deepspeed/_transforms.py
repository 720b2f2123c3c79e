"""The engine's transforms, with DeepSpeed's switches, counts and places for their state."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...ops._apply_mask import apply_mask
from ...pruning import Criterion, Magnitude, Pruning, StructuredPruning
from ...pruning.criteria import Movement
from ...pruning.criteria.base import MaskState
from ...quantization import ActivationQuantizer
from ...quantization.grids import DeepSpeedActivationGrid
from ...transform import Serialized
from .._shared import Unsaved, rank_, require
from ._grid import QuantizeThenMask, WeightGrid
from .config import ACTIVATIONS, CHANNELS, HEADS, ROWS, SPARSE, WEIGHTS
from .utils import count_kept

MADE_BY = "torchsparse_ext.compat.deepspeed.init_compression"

SLOTS = {
    WEIGHTS: "quantization",
    ACTIVATIONS: "activation_quantizer",
    SPARSE: "pruning",
    ROWS: "output_pruning",
    HEADS: "input_pruning",
    CHANNELS: "output_pruning",
}
MASK_NAMES = {technique: f"{technique}_mask" for technique in (SPARSE, ROWS, HEADS, CHANNELS)}
SCORE_NAMES = {
    SPARSE: "sparse_mask_scores",
    ROWS: "row_mask_scores",
    HEADS: "head_pruning_scores",
    CHANNELS: "channel_mask_scores",
}


class Switched(Unsaved):
    """Off until the scheduler reaches `offset`. `options` are the group's and shared parameters."""

    enabled = False
    made_by: str | None = MADE_BY
    technique: str
    options: dict[str, Any]

    def prepare_(self, technique: str, options: dict[str, Any]) -> None:
        self.technique, self.options = technique, dict(options)
        self.unsave_("mask", "bits", "float_share", "noise")

    @property
    def offset(self) -> int:
        return int(self.options.get("schedule_offset", 0))


@dataclass(frozen=True)
class TopK(Movement):
    """The scores start at random, and belong to the layer."""

    def new_state(self, weight: Tensor, mask: Tensor) -> dict[str, Tensor]:
        return {}

    def scores(self, state: MaskState, weight: Tensor) -> Tensor:
        return state.scores.detach().reshape(state.mask.shape)


def criterion_for(method: str) -> Criterion:
    return TopK() if method == "topk" else Magnitude()


class Masking(Switched, Pruning):
    """With method l1 the mask is fixed, and with topk it follows the scores in every call."""

    layer: Any  # the one that owns it

    def join_(self, layer: nn.Module) -> None:
        vars(self)["layer"] = layer
        if self.is_learned:
            bound = 1 / math.sqrt(math.prod(self.upstream_shape[1:]))
            scores = self.layer.weight.new_empty(self.upstream_shape).uniform_(-bound, bound)
            layer.register_parameter(SCORE_NAMES[self.technique], nn.Parameter(scores))
        self.rank_()

    @property
    def is_learned(self) -> bool:
        return isinstance(self.criterion, TopK)

    @property
    def scores(self) -> Tensor:
        return self.layer._parameters[SCORE_NAMES[self.technique]]

    @property
    def upstream_shape(self) -> tuple[int, ...]:
        shape, units = self.layer.weight.shape, self.mask.numel()
        if self.technique in (SPARSE, HEADS):
            return tuple(shape) if self.technique == SPARSE else (1, units)
        return (units, *[1] * (len(shape) - 1))

    def upstream_mask(self) -> Tensor:
        return self.mask.view(self.upstream_shape)

    def rank_(self) -> None:
        total = self.mask.numel()
        if not self.is_learned:
            self.mask.fill_(True)
        rank_(self, self.layer.matrix(), total - count_kept(self.options["dense_ratio"], total))

    def refresh_(self) -> None:
        if self.is_learned and self.enabled:
            self.rank_()

    def restart_(self, matrix: Tensor) -> None:
        self.rank_()


class UnitMasking(Masking, StructuredPruning):
    pass


class WeightRounding(Switched, QuantizeThenMask):
    @property
    def is_moq(self) -> bool:
        return not self.options["quantize_weight_in_forward"]


@dataclass(frozen=True)
class _SettledGrid(WeightGrid):
    """The weight is on the grid already, and rounding it again would shrink it."""

    scales: Tensor | None = None

    def fake_quantize(
        self, weight: Tensor, bits: Tensor | int, mask: Tensor | None, noise: Tensor | None
    ) -> Tensor:
        return apply_mask(weight, mask)

    def round_rows(
        self, weight: Tensor, bits: int, noise: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return weight, self.scales


class Settled(Unsaved, QuantizeThenMask):
    """What cleaning leaves of quantization: each row's scale, for `pack` to find the codes by."""

    grid: _SettledGrid

    def __init__(self, matrix: Tensor, bits: int, symmetric: bool, scales: Tensor | None) -> None:
        super().__init__(matrix, _SettledGrid(symmetric=symmetric, scales=scales), bits)
        self.unsave_("bits")

    def keep_rows_(self, rows: Tensor) -> None:
        if (scales := self.grid.scales) is not None:
            self.grid = replace(self.grid, scales=scales[rows.to(scales.device)])

    def serialize(self, names: Mapping[nn.Module, str]) -> Serialized:
        return None, {}


class InputRounding(Switched, ActivationQuantizer):
    """Its static range, `x_min_max`, moves in every call in training mode."""

    x_min_max: Tensor
    act_range_momentum = 0.95
    replicated_buffers = ()  # each rank moves the range by its own batches

    def bounds(self) -> Tensor | None:
        return self.x_min_max if self.static else None

    @property
    def lacks_range(self) -> bool:
        return self.static and not self.x_min_max.any()

    def forget_range_(self) -> None:
        if self.static:
            self.x_min_max.zero_()

    def quantize_heads(self, x: Tensor, kept: Tensor) -> Tensor:
        return self.quantize(x)  # DeepSpeed's range includes the pruned heads

    def serialize(self, names: Mapping[nn.Module, str]) -> Serialized:
        """Once cleaned, no step count says whether it is on, so save it as a plain quantizer."""
        if self.made_by is not None or not self.enabled:
            return super().serialize(names) if self.made_by else (None, {})
        own = ActivationQuantizer(self.bits.device, self.grid, self.target_bits, self.static)
        if self.static:
            own.range.copy_(self.x_min_max)
        return own.serialize(names)

    def _register_range(self, device: torch.device) -> None:
        self.register_buffer("x_min_max", torch.zeros(2, dtype=torch.float32, device=device))

    def _record_extremes_(self, extremes: Tensor) -> None:
        bounds, momentum = self.x_min_max, self.act_range_momentum
        earlier = torch.where(bounds[0] == bounds[1], extremes, bounds)
        moved = earlier * momentum + extremes * (1 - momentum)
        bounds.copy_(torch.where(extremes.isfinite().all(), moved, bounds))


class QuantAct(InputRounding):
    """A static activation quantizer, called as `quantizer(x, num_bits)`."""

    def __init__(self, act_range_momentum: float = 0.95, quant_mode: str = "symmetric") -> None:
        require(
            quant_mode in ("symmetric", "asymmetric"), f"QuantAct: unknown mode {quant_mode!r}."
        )
        grid = DeepSpeedActivationGrid(symmetric=quant_mode == "symmetric")
        super().__init__(torch.get_default_device(), grid, 8, static=True)
        self.act_range_momentum, self.quant_mode = act_range_momentum, quant_mode
        self.unsave_("bits")

    def forward(self, x: Tensor, num_bits: int, *args: Any) -> Tensor:
        self.bits.fill_(num_bits)
        return self.quantize(x)
