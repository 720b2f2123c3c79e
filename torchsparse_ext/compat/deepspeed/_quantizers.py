"""The transforms for DeepSpeed's weight and activation quantization, and its weight grid."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...formats import Encoding, Matrix
from ...ops._apply_mask import apply_mask
from ...ops._deepspeed_fake_quantize import deepspeed_fake_quantize, round_groups, scheme_for
from ...quantization import ActivationQuantizer, Grid, Submatrix, WeightQuantizer
from ...quantization.grids import DeepSpeedActivationGrid
from ...transform import Serialized
from .._base_classes import KeylessTransform
from .._checks import require
from ._techniques import TechniqueTransform

MAX_BITS = 32


@dataclass(frozen=True)
class WeightGrid(Grid):
    """Splits the flattened weight into `groups` equal groups; None makes each row a group."""

    groups: int | None = None

    def settings(self) -> dict[str, Any]:
        return {"grid": "deepspeed", "groups": self.groups, "symmetric": self.symmetric}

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
        quantized = deepspeed_fake_quantize(weight, bits, groups, self.symmetric, noise)
        return apply_mask(quantized, mask)

    def quantize_with_scales(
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
        return self.noise is None and self.grid.groups is None

    def quantize_layer(
        self, weight: Tensor, mask: Tensor | None, columns: Tensor | None, order: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        rounded = self.quantize(weight, None)
        return rounded, apply_mask(rounded, mask)

    def encode(self, weight: Tensor, mask: Tensor | None, remaining: Submatrix) -> Matrix:
        """Split each float32 scale into a power of two, which bfloat16 holds, and a row factor."""
        bits, symmetric = int(self.bits), self.grid.symmetric
        weight, scales = self.grid.quantize_with_scales(weight, bits, self.noise)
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


class DeepSpeedWeightQuantizer(TechniqueTransform, QuantizeThenMask):
    """Quantizes a weight at a fixed bit width, or at the one that MoQ's schedule has reached."""

    @property
    def is_moq(self) -> bool:
        return not self.options["quantize_weight_in_forward"]


@dataclass(frozen=True)
class _CleanedGrid(WeightGrid):
    """Leaves an already quantized weight alone: quantizing again would clip its range again."""

    scales: Tensor | None = None

    def fake_quantize(
        self, weight: Tensor, bits: Tensor | int, mask: Tensor | None, noise: Tensor | None
    ) -> Tensor:
        return apply_mask(weight, mask)

    def quantize_with_scales(
        self, weight: Tensor, bits: int, noise: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return weight, self.scales


class CleanedQuantizer(KeylessTransform, QuantizeThenMask):
    """Holds each row's scale after `redundancy_clean`, so that `pack` can recover the codes."""

    grid: _CleanedGrid

    def __init__(self, matrix: Tensor, bits: int, symmetric: bool, scales: Tensor | None) -> None:
        super().__init__(matrix, _CleanedGrid(symmetric=symmetric, scales=scales), bits)
        self.omit_from_state_dict_("bits")

    def keep_rows_(self, rows: Tensor) -> None:
        if (scales := self.grid.scales) is not None:
            self.grid = replace(self.grid, scales=scales[rows.to(scales.device)])

    def serialize(self, names: Mapping[nn.Module, str]) -> Serialized:
        return None, {}


class DeepSpeedActivationQuantizer(TechniqueTransform, ActivationQuantizer):
    """Quantizes a layer's input. A static range, `x_min_max`, is updated by each training call."""

    x_min_max: Tensor
    act_range_momentum = 0.95
    has_replicated_buffers = False  # each rank updates the range from its own batches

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
        """Save it as a plain quantizer after cleaning, which removes the count that enables it."""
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


class QuantAct(DeepSpeedActivationQuantizer):
    """A static activation quantizer, called as `quantizer(x, num_bits)`."""

    def __init__(self, act_range_momentum: float = 0.95, quant_mode: str = "symmetric") -> None:
        require(
            quant_mode in ("symmetric", "asymmetric"), f"QuantAct: unknown mode {quant_mode!r}."
        )
        grid = DeepSpeedActivationGrid(symmetric=quant_mode == "symmetric")
        super().__init__(torch.get_default_device(), grid, 8, static=True)
        self.act_range_momentum, self.quant_mode = act_range_momentum, quant_mode
        self.omit_from_state_dict_("bits")

    def forward(self, x: Tensor, num_bits: int, *args: Any) -> Tensor:
        self.bits.fill_(num_bits)
        return self.quantize(x)
