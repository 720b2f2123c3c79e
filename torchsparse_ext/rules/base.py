"""What all rules share: their targets, their schedule, and what the compressor asks of them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from ..nn import SparseLayer
from ..schedule import Schedule, Timeline
from ..transform import Transform

Target = str | re.Pattern[str] | type[nn.Module]
Targets = Target | Sequence[Target]


def as_list(targets: Targets) -> list[Target]:
    return list(targets) if isinstance(targets, list | tuple) else [targets]  # type: ignore[list-item]


class Rule(ABC):
    """What the compressor needs of a rule. It knows nothing else about pruning or quantization."""

    slot: ClassVar[str]  # the attribute of a training layer that this rule fills
    reads_weights: ClassVar[bool] = False  # in `apply`, so they must be finite by then
    targets: Targets
    exclude: Targets
    schedule: Schedule | None

    @abstractmethod
    def new_transform(self, matrix: Tensor, previous: Any, index: int) -> Transform:
        """The state for one weight, seen as [outputs, inputs]; a ValueError if it cannot have one.

        `previous` is what the slot holds already, and `index` this rule's place in the recipe.
        """

    @abstractmethod
    def value(self, timeline: Timeline, step: int) -> Any:
        """What the schedule asks for after `step` steps."""

    @abstractmethod
    def apply(self, layers: Sequence[SparseLayer], value: Any) -> None: ...

    @abstractmethod
    def shortfall(self, layers: Sequence[SparseLayer]) -> str | None:
        """Where the layers stand, if that is not yet the target."""

    def timeline(self, total_steps: int | None) -> Timeline:
        return (self.schedule or Schedule()).timeline(total_steps)

    def agrees_with(self, other: Any) -> bool:
        """Whether the two would do the same to a weight that they both select."""
        return bool(replace(other, targets=self.targets, exclude=self.exclude) == self)

    def __str__(self) -> str:
        names = [t.__name__ if isinstance(t, type) else repr(t) for t in as_list(self.targets)]
        return f"{type(self).__name__}({', '.join(names)})"

    @property
    def _initial(self) -> float | None:
        return None if self.schedule is None else self.schedule.initial

    def _check_common(self) -> None:
        if not as_list(self.targets):
            raise ValueError("targets is empty; name at least one layer")
        for target in as_list(self.targets) + as_list(self.exclude):
            if isinstance(target, str):
                try:
                    re.compile(target)
                except re.error as error:
                    raise ValueError(
                        f"{target!r} is not a regular expression ({error}); '.*' means any text"
                    ) from None
            elif not isinstance(target, re.Pattern) and not (
                isinstance(target, type) and issubclass(target, nn.Module)
            ):
                raise ValueError(
                    f"a target is a regular expression or a module class, found {target!r}"
                )
        if not isinstance(self.schedule, Schedule | None):
            raise ValueError(f"schedule must be a Schedule, found {self.schedule!r}")
