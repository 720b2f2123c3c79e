"""Which weights are pruned together. A pattern sees a weight as [outputs, inputs]."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from ..ops import nm_mask
from ..utils.errors import check_count, located
from ..utils.targets import Targets, check_targets

Ranked = tuple[Tensor, Tensor | None]
Side = Literal["outputs", "inputs"]


class Pattern(ABC):
    """By default, every weight is a unit of its own."""

    is_structured: ClassVar[bool] = False

    @abstractmethod
    def __str__(self) -> str: ...

    @property
    def full_sparsity(self) -> float | None:
        """The sparsity that the pattern itself fixes, if it does."""
        return None

    @property
    def unit_shape(self) -> tuple[int, int]:
        return 1, 1

    @property
    def period(self) -> tuple[int, int]:
        """The rows and columns after which the pattern repeats."""
        return self.unit_shape

    def check_shape(self, rows: int, cols: int) -> None:
        self._check_divides("out_features", rows, self.period[0])
        self._check_divides("in_features", cols, self.period[1])

    def units(self, scores: Tensor, mask: Tensor | None, signed: bool) -> Ranked:
        """Each unit's score, and whether it is kept now; `mask` is None where that does not count.

        Unless `signed`, it is magnitudes that rank, both of `scores` and of the result.
        """
        return scores, mask

    def expand(self, kept_units: Tensor) -> Tensor:
        """The mask of the weights, from that of the units."""
        return kept_units

    def _check_divides(self, what: str, size: int, divisor: int) -> None:
        if size % divisor:
            raise ValueError(
                f"pattern '{self}' needs {what} divisible by {divisor}, found {size}; "
                "exclude this layer"
            )


@dataclass(frozen=True)
class Unstructured(Pattern):
    def __str__(self) -> str:
        return "unstructured"


@dataclass(frozen=True)
class NofM(Pattern):
    """The best `kept` of each `run` inputs can never go; the others are ranked as usual."""

    kept: int
    run: int

    def __str__(self) -> str:
        return f"{self.kept}:{self.run}"

    @property
    def full_sparsity(self) -> float:
        return 1 - self.kept / self.run

    @property
    def period(self) -> tuple[int, int]:
        return 1, self.run

    def units(self, scores: Tensor, mask: Tensor | None, signed: bool) -> Ranked:
        if mask is None:
            safe = nm_mask(scores, self.kept, self.run, absolute=not signed)
            return scores.masked_fill(safe, torch.inf), None
        # Below every magnitude, so that a pruned weight is not chosen over a kept zero.
        ranked = scores.abs().masked_fill_(~mask, -1)
        safe = nm_mask(ranked, self.kept, self.run)
        return scores.masked_fill(safe, torch.inf), mask | safe


@dataclass(frozen=True)
class Blocks(Pattern):
    """A block's score is the sum of its weights' scores."""

    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.height}x{self.width}"

    @property
    def unit_shape(self) -> tuple[int, int]:
        return self.height, self.width

    def units(self, scores: Tensor, mask: Tensor | None, signed: bool) -> Ranked:
        shape = (len(scores) // self.height, self.height, -1, self.width)
        sums = (
            (scores if signed else scores.abs()).reshape(shape).sum(1, dtype=torch.float32).sum(2)
        )
        if mask is None:
            return sums, None
        return sums, mask.view(torch.uint8).reshape(shape).amax(1).amax(2).bool()

    def expand(self, kept_units: Tensor) -> Tensor:
        blocks = kept_units[:, None, :, None].expand(-1, self.height, -1, self.width)
        return blocks.reshape(len(kept_units) * self.height, -1)


@dataclass(frozen=True)
class StructuredPattern(Pattern):
    """`dependents` are the other modules that lose the same units.

    Left out, they are found; `[]` means none, so the units are masked and never removed.
    """

    is_structured = True
    name: ClassVar[str]
    side: ClassVar[Side] = "outputs"
    dependents: Targets | None = None

    def __post_init__(self) -> None:
        with located(type(self).__name__):
            check_targets([] if self.dependents is None else self.dependents)

    def __str__(self) -> str:
        return self.name

    @property
    def slot(self) -> str:
        """The attribute of a training layer that holds the mask."""
        return "output_pruning" if self.side == "outputs" else "input_pruning"


@dataclass(frozen=True)
class Rows(StructuredPattern):
    """A linear layer's outputs, with their biases and the inputs of the layers that read them."""

    name = "rows"


@dataclass(frozen=True)
class Channels(StructuredPattern):
    """A convolution's filters, with their BatchNorm and the inputs of the layers that read them."""

    name = "channels"


@dataclass(frozen=True)
class Heads(StructuredPattern):
    """Attention heads. The target is the output projection; query, key and value depend on it.

    `count` is how many heads each layer has, where that cannot be found.
    """

    name, side = "heads", "inputs"
    _: KW_ONLY
    count: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.count is not None:
            with located("Heads"):
                check_count("count", self.count)


STRUCTURED: dict[str, type[StructuredPattern]] = {cls.name: cls for cls in (Rows, Heads, Channels)}


def parse_pattern(pattern: Any) -> Pattern:
    if isinstance(pattern, Pattern):
        return pattern
    text = pattern.replace(" ", "").lower() if isinstance(pattern, str) else ""
    if text == "unstructured":
        return Unstructured()
    if match := re.fullmatch(r"([1-9]\d*)([:x])([1-9]\d*)", text):
        first, second = int(match[1]), int(match[3])
        if match[2] == "x":
            return Blocks(first, second)
        if first < second:
            return NofM(first, second)
        raise ValueError(f"pattern {pattern!r} keeps N of each M, so N must be less than M")
    raise ValueError(
        f"unknown pattern {pattern!r}; use 'unstructured', 'N:M' as in '2:4', 'RxC' as in '4x1', "
        "or Rows(), Heads() or Channels()"
    )


def check_sparsity(name: str, sparsity: Any, pattern: Pattern) -> float:
    """`sparsity` as a float, if `pattern` can reach it."""
    is_number = isinstance(sparsity, Real) and not isinstance(sparsity, bool)
    if not is_number or not 0 <= sparsity < 1:
        raise ValueError(
            f"{name} is the share of zeros, from 0 up to but not including 1, found {sparsity!r}"
        )
    full = pattern.full_sparsity
    if full is not None and math.isclose(sparsity, full, abs_tol=1e-3):
        return full  # 0.667 for 1:3
    if full is not None and float(sparsity) > full:
        raise ValueError(f"pattern '{pattern}' cannot pass {name} {full:g}, found {sparsity!r}")
    return float(sparsity)
