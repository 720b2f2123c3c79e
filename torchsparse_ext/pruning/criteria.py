"""How important each weight is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor


class Criterion(ABC):
    name: ClassVar[str]

    @abstractmethod
    def scores(self, weight: Tensor) -> Tensor:
        """A [rows, cols] whose magnitudes are ranked; the top-k op drops the signs as it reads."""


@dataclass(frozen=True)
class Magnitude(Criterion):
    name = "magnitude"

    def scores(self, weight: Tensor) -> Tensor:
        return weight


_BY_NAME = {criterion.name: criterion for criterion in (Magnitude,)}


def parse_criterion(criterion: Any) -> Criterion:
    if isinstance(criterion, Criterion):
        return criterion
    if isinstance(criterion, str) and criterion.lower() in _BY_NAME:
        return _BY_NAME[criterion.lower()]()
    raise ValueError(f"unknown criterion {criterion!r}; choose from {', '.join(_BY_NAME)}")
