"""Grids. Each owns its grouping of a [rows, cols] weight, and applies the mask last."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ...formats import Matrix
from ...ops._apply_mask import apply_mask
from ...ops._fake_quantize import check_grid, quantize, scheduled_fake_quantize
from ...ops._library import define


class Encoded(NamedTuple):
    """A weight as it is packed. With `row_factors` (float32), each row is that times `matrix`."""

    matrix: Matrix
    row_factors: Tensor | None = None


class Submatrix(NamedTuple):
    """The rows and the columns that shrinking leaves, as bool vectors; None for all."""

    rows: Tensor | None = None
    cols: Tensor | None = None

    def of(self, matrix: Any) -> Any:
        if matrix is not None and self.rows is not None:
            matrix = matrix[self.rows]
        return matrix if matrix is None or self.cols is None else matrix[:, self.cols]


class Grid(ABC):
    """`noise` is for stochastic rounding: uint8 in the weight's shape, evenly distributed."""

    sees_mask: ClassVar[bool] = True  # whether pruned weights are left out of the range

    @property
    def is_rowwise(self) -> bool:
        """Whether a row can be rounded without the others."""
        return True

    def period(self, rows: int, cols: int) -> tuple[int, int]:
        """The size of the tiles of a weight that can each be rounded without the others."""
        return 1 if self.is_rowwise else rows, cols

    @abstractmethod
    def settings(self) -> dict[str, Any]: ...

    @abstractmethod
    def check(self, where: str, bits: Any) -> None:
        """Raises a ValueError unless the grid exists at this width."""

    @abstractmethod
    def fake_quantize(
        self, weight: Tensor, bits: Tensor, mask: Tensor | None, noise: Tensor | None
    ) -> Tensor:
        """With a straight-through gradient. At 0 bits it only masks."""

    @abstractmethod
    def encode(
        self, weight: Tensor, bits: int, mask: Tensor | None, noise: Tensor | None, kept: Submatrix
    ) -> Encoded:
        """What decodes to exactly the `kept` part of the result of `fake_quantize`."""


def dither(noise: Tensor) -> Tensor:
    """Evenly spread over (-0.5, 0.5): added before rounding, it makes the rounding unbiased."""
    return (noise.float() - 127.5) / 256


@dataclass(frozen=True)
class DefaultGrid(Grid):
    """The grid of `ops.fake_quantize`."""

    group_size: int | None
    symmetric: bool

    def settings(self) -> dict[str, Any]:
        return asdict(self)

    def period(self, rows: int, cols: int) -> tuple[int, int]:
        return 1, self.group_size or cols

    def check(self, where: str, bits: Any) -> None:
        check_grid(where, bits, self.group_size, self.symmetric)

    def fake_quantize(
        self, weight: Tensor, bits: Tensor, mask: Tensor | None, noise: Tensor | None
    ) -> Tensor:
        if noise is None:
            return scheduled_fake_quantize(weight, bits, self.group_size, self.symmetric, mask)
        return _stochastic_op(weight, bits, self.group_size, self.symmetric, noise, mask)

    def encode(
        self, weight: Tensor, bits: int, mask: Tensor | None, noise: Tensor | None, kept: Submatrix
    ) -> Encoded:
        weight, mask, noise = kept.of(weight), kept.of(mask), kept.of(noise)
        matrix = quantize(weight, bits, self.group_size, self.symmetric, mask)
        if noise is not None:
            matrix = _rounded_stochastically(matrix, apply_mask(weight.detach(), mask), noise)
        return Encoded(matrix)


def _rounded_stochastically(nearest: Matrix, weight: Tensor, noise: Tensor) -> Matrix:
    """On the scales of `nearest`, each code is one of its weight's two neighbours."""
    e, scales = nearest.encoding, nearest.scales
    assert e.bits is not None and scales is not None

    def per_column(per_group: Tensor) -> Tensor:
        return per_group.float().repeat_interleave(e.group_size, 1)[:, : e.cols]

    zero = (e.zero_code or 0) if nearest.zero_points is None else per_column(nearest.zero_points)
    levels = (weight / per_column(torch.where(scales > 0, scales, 1)) + dither(noise)).round_()
    codes = (levels + zero).clamp_(int(e.symmetric), 2**e.bits - 1)
    return replace(nearest, values=codes.to(torch.uint8).contiguous())


def _stochastic(
    weight: Tensor,
    bits: Tensor,
    group_size: int | None,
    symmetric: bool,
    noise: Tensor,
    mask: Tensor | None,
) -> Tensor:
    if not (width := int(bits)):
        return scheduled_fake_quantize(weight.detach(), bits, group_size, symmetric, mask)
    encoded = DefaultGrid(group_size, symmetric).encode(weight, width, mask, noise, Submatrix())
    return encoded.matrix.decode().contiguous()


_stochastic_op = define(
    "stochastic_fake_quantize(Tensor weight, Tensor bits, int? group_size, bool symmetric, "
    "Tensor noise, Tensor? mask) -> Tensor",
    _stochastic,
    lambda weight, *_: weight.new_empty(weight.shape),
    lambda ctx, inputs, output: ctx.save_for_backward(inputs[-1]),
    lambda ctx, grad: (apply_mask(grad, *ctx.saved_tensors), *[None] * 5),
)
