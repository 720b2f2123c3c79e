"""The transform that quantizes a training layer's weight."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends.scalars import note_scalar, write_scalar_
from ..distributed import Axes, assign_, is_sharded, local
from ..formats import Matrix
from ..ops._apply_mask import apply_mask
from ..transform import Serialized, Transform, count_from_tensor
from ..utils.errors import check_number
from .grids import GRIDS, DefaultGrid, FullRangeGrid, Grid
from .roundings import ROUNDINGS, NoiseRounding


class Submatrix(NamedTuple):
    """The rows and the columns that shrinking leaves, as bool vectors; None for all."""

    rows: Tensor | None = None
    cols: Tensor | None = None

    def of(self, matrix: Any) -> Any:
        if matrix is not None and self.rows is not None:
            matrix = matrix[self.rows]
        return matrix if matrix is None or self.cols is None else matrix[:, self.cols]


WHOLE = Submatrix()


class WeightQuantizer(Transform):
    """Holds a weight's grid, rounding and current bit width.

    `bits` is 0 until a schedule starts, and `target_bits` once it has ended. Scales follow from the
    weights on every call, so they cannot go stale. `float_share` is how much of the unquantized
    weight is blended in. `noise` is drawn once a step, so that all uses within a step agree.
    """

    bits: Tensor
    float_share: Tensor | None
    noise: Tensor | None

    def __init__(
        self,
        like: Tensor,
        grid: Grid,
        target_bits: int,
        rounding: Any = "nearest",
        blends: bool = False,
    ) -> None:
        super().__init__()
        self.grid, self.target_bits, self.rounding = grid, target_bits, ROUNDINGS.parse(rounding)
        self._last_set, has_noise = (target_bits, 0.0, 0), isinstance(self.rounding, NoiseRounding)
        with torch.inference_mode(False):
            share = like.new_zeros((), dtype=torch.float32) if blends else None
            noise = like.new_full(like.shape, 128, dtype=torch.uint8) if has_noise else None
            self.register_buffer("bits", torch.tensor(target_bits, device=like.device))
        note_scalar(self.bits, target_bits)
        self.register_buffer("float_share", share)
        self.register_buffer("noise", noise)

    def __setstate__(self, state: dict[str, Any]) -> None:
        name = "nearest" if state["_buffers"]["noise"] is None else "stochastic"
        super().__setstate__({"rounding": ROUNDINGS.parse(name)} | state)  # 0.1.0 pickled none

    def settings(self) -> dict[str, Any]:
        settings = {"bits": self.target_bits, **self.grid.settings()}
        if self.noise is not None:
            rounding = ROUNDINGS.describe(self.rounding)
            settings |= {"stochastic": True} if rounding == "stochastic" else {"rounding": rounding}
        return settings if self.float_share is None else settings | {"blends": True}

    def serialize(self, names: Mapping[nn.Module, str]) -> Serialized:
        GRIDS.check_saveable(self.grid)
        if self.noise is not None:
            ROUNDINGS.check_saveable(self.rounding)
        return super().serialize(names)

    @property
    def is_rowwise(self) -> bool:
        """Whether any selection of rows is known to quantize the same without the rest."""
        return self.noise is None and type(self.grid) in (DefaultGrid, FullRangeGrid)

    @property
    def is_blending(self) -> bool:
        return self.float_share is not None and bool(self.float_share > 0)

    def set_(self, bits: int, float_share: float = 0.0, seed: int = 0) -> None:
        """Set the bit width and the blend in place, and draw this step's noise from `seed`."""
        self._last_set, noise = (bits, float_share, seed), self.noise
        write_scalar_(self.bits, bits)
        if self.float_share is not None:
            self.float_share.fill_(float_share)
        if isinstance(self.rounding, NoiseRounding) and bits and noise is not None:
            if noise.is_meta:
                return
            # With its own generator, ranks agree, a resumed run repeats, and dropout is unaffected.
            generator = torch.Generator(noise.device).manual_seed(seed)
            whole = local(noise).new_empty(noise.shape) if is_sharded(noise) else noise
            assign_(noise, self.rounding.draw_(whole, generator))

    def axes(self) -> dict[str, Axes]:
        return {} if self.noise is None else {"noise": (0, 1)}

    def quantize(self, weight: Tensor, mask: Tensor | None, order: Tensor | None = None) -> Tensor:
        """Fake-quantize and mask `weight`, forming groups as if its columns stood in `order`."""
        if order is None:
            rounded = self.grid.fake_quantize(weight, self.bits, mask, self.noise)
        else:
            kept, noise = (t if t is None else t.index_select(1, order) for t in (mask, self.noise))
            rounded = self.grid.fake_quantize(weight.index_select(1, order), self.bits, kept, noise)
            rounded = rounded.index_select(1, order.argsort())
        if self.float_share is None:
            return rounded
        return rounded.lerp(apply_mask(weight, mask), self.float_share.to(weight.dtype))

    def quantize_layer(
        self, weight: Tensor, mask: Tensor | None, columns: Tensor | None, order: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return what a pruned weight would be if it came back, and the quantized, masked weight.

        Where `columns` is false, structured pruning has removed the input. Those columns stay out
        of the groups and are not quantized, so that shrinking changes no other weight.
        """
        if columns is None:
            return weight, self.quantize(weight, mask)
        kept = columns.expand(weight.shape) if mask is None else mask & columns
        rounded = self.quantize(weight, kept, order)
        return weight, torch.where(columns, rounded, apply_mask(weight, mask))

    def encode(self, weight: Tensor, mask: Tensor | None, remaining: Submatrix) -> Matrix:
        """Return the codes and scales of the part of `weight` that shrinking leaves."""
        weight, mask, noise = map(remaining.of, (weight, mask, self.noise))
        codes = self.grid.encode(weight, bits := int(self.bits), mask, noise)
        e = codes.encoding if isinstance(codes, Matrix) else None
        if not e or (e.dtype, e.bits) != (weight.dtype, None if codes.scales is None else bits):
            raise ValueError(
                f"{type(self.grid).__name__}.encode must return a Matrix of the weight's dtype, "
                f"with {bits}-bit codes and their scales, or with floats"
            )
        return codes

    def reset_(self) -> None:
        if self.noise is not None:
            local(self.noise).fill_(128)
        self.set_(*self._last_set)

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state)
        if "bits" in state and (bits := count_from_tensor("its bit width", state["bits"])):
            self.grid.check("the checkpoint's bit width", bits)
        if (share := state.get("float_share")) is not None and share.numel() == 1:
            check_number("its float_share", share.item(), 0, 1)
