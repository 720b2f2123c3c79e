"""What quantizers ask of a grid."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from ...backends.scalars import read_scalar
from ...formats import GridParams, Matrix
from ...ops._apply_mask import apply_mask
from ...ops._fake_quantize import check_grid
from ...ops._library import as_rows
from ...ops._straight_through import straight_through
from ...utils.registry import Registry


@dataclass(frozen=True)
class Grid:
    """Quantizes each row of a matrix in groups of `group_size` columns; None is one group a row.

    A `name` and `encode` are enough for weights and activations alike. Further options are further
    dataclass fields, with values that JSON can hold.
    """

    name: ClassVar[str]
    has_static_range: ClassVar[bool] = False  # whether `quantize_activations` takes `bounds`
    takes_noise: ClassVar[bool] = False  # whether `encode` does, as stochastic rounding needs

    group_size: int | None = None
    symmetric: bool = True

    def encode(
        self, weight: Tensor, bits: int, mask: Tensor | None, noise: Tensor | None
    ) -> Matrix:
        """Return the codes and scales of a [rows, cols] weight.

        Where `mask` is false, a weight must decode to zero and must not affect its group. With
        `takes_noise`, add any `(noise - 127.5) / 256` to the levels before rounding them.
        """
        raise NotImplementedError

    def check(self, where: str, bits: Any) -> None:
        """Raise a ValueError that starts with `where` unless weights can have `bits` bits."""
        check_grid(where, bits, self.group_size, self.symmetric)

    def keeps_signs(self, bits: int) -> bool:
        """Return whether weights of `bits` bits are chosen by their signs, instead of rounded."""
        return self.symmetric and bits < 3

    def fake_quantize(
        self, weight: Tensor, bits: Tensor | int, mask: Tensor | None, noise: Tensor | None
    ) -> Tensor:
        """Return what `encode` decodes to, with a straight-through gradient. 0 bits only masks."""
        if (bit_width := read_scalar(bits)) and weight.numel():
            kept = None if mask is None else as_rows(mask)
            codes = self.encode(as_rows(weight.detach()), bit_width, kept, noise)
            weight = straight_through(codes.decode().view(weight.shape), weight)
        return apply_mask(weight, mask)

    def quantize_activations(self, x: Tensor, bits: Tensor | int, bounds: Tensor | None) -> Tensor:
        """Fake-quantize [..., features] over the range `bounds`, or each token over its own."""
        return self.fake_quantize(x, bits, None, None)

    def kernel_params(self, bits: int, bounds: Tensor | None) -> GridParams | None:
        """Return how a kernel can do `quantize_activations` itself, or None if it cannot."""
        return None

    def settings(self) -> dict[str, Any]:
        """Return the fields from which `GRIDS.parse` rebuilds this grid."""
        shared = {"group_size": self.group_size, "symmetric": self.symmetric}
        grid = GRIDS.describe(self, omit=shared)
        return shared if grid == "default" else shared | {"grid": grid}


GRIDS: Registry[Grid] = Registry("grid", Grid)
