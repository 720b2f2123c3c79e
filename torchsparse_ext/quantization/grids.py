"""Grids. Each owns its grouping of a [rows, cols] weight, and applies the mask last."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from ..formats import Matrix
from ..ops._fake_quantize import check_grid, quantize, scheduled_fake_quantize


class Grid(ABC):
    @abstractmethod
    def settings(self) -> dict[str, Any]: ...

    @abstractmethod
    def check(self, where: str, bits: Any) -> None:
        """Raises a ValueError unless the grid exists at this width."""

    @abstractmethod
    def fake_quantize(self, weight: Tensor, bits: Tensor, mask: Tensor | None) -> Tensor:
        """With a straight-through gradient. At 0 bits it only masks."""

    @abstractmethod
    def encode(self, weight: Tensor, bits: int, mask: Tensor | None) -> Matrix:
        """What decodes to exactly the result of `fake_quantize`."""


@dataclass(frozen=True)
class DefaultGrid(Grid):
    """The grid of `ops.fake_quantize`."""

    group_size: int | None
    symmetric: bool

    def settings(self) -> dict[str, Any]:
        return asdict(self)

    def check(self, where: str, bits: Any) -> None:
        check_grid(where, bits, self.group_size, self.symmetric)

    def fake_quantize(self, weight: Tensor, bits: Tensor, mask: Tensor | None) -> Tensor:
        return scheduled_fake_quantize(weight, bits, self.group_size, self.symmetric, mask)

    def encode(self, weight: Tensor, bits: int, mask: Tensor | None) -> Matrix:
        return quantize(weight, bits, self.group_size, self.symmetric, mask)
