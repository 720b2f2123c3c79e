"""Patterns group the weights of an [outputs, inputs] matrix into *units* that are pruned whole."""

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

# Each unit's score, and whether it is kept now. The second is None if pruned units can regrow.
UnitScores = tuple[Tensor, Tensor | None]
Side = Literal["outputs", "inputs"]


class Pattern(ABC):
    """The base class of patterns. By default, every weight is a unit of its own."""

    is_structured: ClassVar[bool] = False

    @abstractmethod
    def __str__(self) -> str: ...

    @property
    def full_sparsity(self) -> float | None:
        """The sparsity that the pattern implies, as 2:4 implies 0.5, or None."""
        return None

    @property
    def unit_shape(self) -> tuple[int, int]:
        return 1, 1

    @property
    def period(self) -> tuple[int, int]:
        """The rows and columns after which the pattern repeats."""
        return self.unit_shape

    def check_shape(self, rows: int, cols: int) -> None:
        sizes = {"out_features": rows, "in_features": cols}
        for (name, size), divisor in zip(sizes.items(), self.period, strict=True):
            if size % divisor:
                raise ValueError(
                    f"pattern '{self}' needs {name} divisible by {divisor}, found {size}; "
                    "exclude this layer"
                )

    def units(self, scores: Tensor, mask: Tensor | None, signed: bool) -> UnitScores:
        """Reduce the weights' scores and current mask to those of the units.

        `mask` is None if pruned units can regrow. Unless `signed`, absolute values are ranked, both
        of `scores` and of the result.
        """
        return scores, mask

    def expand(self, kept_units: Tensor) -> Tensor:
        """Return the mask of the weights, given that of the units."""
        return kept_units


@dataclass(frozen=True)
class Unstructured(Pattern):
    def __str__(self) -> str:
        return "unstructured"


@dataclass(frozen=True)
class NofM(Pattern):
    """N:M sparsity: the best `kept` of each `run` inputs always stay, and the rest are ranked."""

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

    def units(self, scores: Tensor, mask: Tensor | None, signed: bool) -> UnitScores:
        if mask is None:
            protected = nm_mask(scores, self.kept, self.run, absolute=not signed)
            return scores.masked_fill(protected, torch.inf), None
        # -1 is below every magnitude, so a pruned weight is not chosen over a kept zero.
        ranked = scores.abs().masked_fill_(~mask, -1)
        protected = nm_mask(ranked, self.kept, self.run)
        return scores.masked_fill(protected, torch.inf), mask | protected


@dataclass(frozen=True)
class Blocks(Pattern):
    """The block pattern, such as 4x1. A unit's score is the sum of its weights' scores."""

    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.height}x{self.width}"

    @property
    def unit_shape(self) -> tuple[int, int]:
        return self.height, self.width

    def units(self, scores: Tensor, mask: Tensor | None, signed: bool) -> UnitScores:
        shape = (len(scores) // self.height, self.height, -1, self.width)
        scores = scores if signed else scores.abs()
        sums = scores.reshape(shape).sum(1, dtype=torch.float32).sum(2)
        if mask is None:
            return sums, None
        return sums, mask.view(torch.uint8).reshape(shape).amax(1).amax(2).bool()

    def expand(self, kept_units: Tensor) -> Tensor:
        blocks = kept_units[:, None, :, None].expand(-1, self.height, -1, self.width)
        return blocks.reshape(len(kept_units) * self.height, -1)


@dataclass(frozen=True)
class StructuredPattern(Pattern):
    """A pattern of whole rows, heads or channels, which shrinking can remove from the model.

    `dependents` are the other modules that lose the same units. By default they are found
    automatically; `[]` means none, so the units are masked and never removed.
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

    `count` is the number of heads in each layer. Give it if it cannot be found automatically.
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


def check_saveable(pattern: Pattern) -> None:
    """Raise unless `pattern` is built in. A subclass would be loaded as its base class."""
    if type(pattern) not in (Unstructured, NofM, Blocks, *STRUCTURED.values()):
        raise ValueError(
            f"its pattern {type(pattern).__name__} is not built in, so no file can name it; "
            "finalize() or pack() the model first, or save its state_dict()"
        )


def parse_pattern(pattern: Any) -> Pattern:
    """Return `pattern` as an object, given one or a string such as "2:4" or "4x1"."""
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
    """Return `sparsity` as a float, or raise a ValueError if `pattern` cannot reach it."""
    is_number = isinstance(sparsity, Real) and not isinstance(sparsity, bool)
    if not is_number or not 0 <= sparsity < 1:
        raise ValueError(
            f"{name} is the share of zeros, from 0 up to but not including 1, found {sparsity!r}"
        )
    full = pattern.full_sparsity
    if full is not None and math.isclose(sparsity, full, abs_tol=1e-3):
        return full  # so that 0.667 is accepted for 1:3
    if full is not None and float(sparsity) > full:
        raise ValueError(f"pattern '{pattern}' cannot pass {name} {full:g}, found {sparsity!r}")
    return float(sparsity)
