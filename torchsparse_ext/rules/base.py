"""What all rules share: their targets, their schedule, and what the compressor asks of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from ..calibration.jobs import Jobs
from ..nn import SparseLayer
from ..transform import Transform
from ..utils.targets import Targets, as_list, check_targets, describe
from .schedule import Schedule, Timeline


class Rule:
    """One entry of a recipe."""

    targets: Targets

    def __str__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(describe, as_list(self.targets)))})"

    def _check_targets(self) -> None:
        if not as_list(self.targets):
            raise ValueError("targets is empty; name at least one layer")
        check_targets(self.targets)


class LayerRule(Rule, ABC):
    """What the compressor needs of a rule. It knows nothing else about pruning or quantization."""

    reads_weights: ClassVar[bool] = False  # in `apply`, so they must be finite by then
    acts_on_inputs: ClassVar[bool] = False  # so a tie's layers each have a transform of their own
    exclude: Targets
    schedule: Schedule | None

    @property
    @abstractmethod
    def slot(self) -> str:
        """The attribute of a training layer that this rule fills."""

    @abstractmethod
    def new_transform(self, matrix: Tensor, previous: Any, index: int) -> Transform:
        """The state for one weight, seen as [outputs, inputs]; a ValueError if it cannot have one.

        `previous` is what the slot holds already, and `index` this rule's place in the recipe.
        """

    def check_transforms(self, transforms: dict[str, Any]) -> None:
        """Raises a ValueError if the target is out of reach for these, by their layers' names."""

    @abstractmethod
    def value(self, timeline: Timeline, step: int) -> Any:
        """What the schedule asks for after `step` steps."""

    @abstractmethod
    def apply(self, layers: Sequence[SparseLayer], value: Any) -> None: ...

    @abstractmethod
    def stands_at(self, layers: Sequence[SparseLayer], value: Any) -> bool:
        """Whether the layers, fresh from a checkpoint, are where `value` would take them."""

    @abstractmethod
    def shortfall(self, layers: Sequence[SparseLayer]) -> str | None:
        """Where the layers stand, if that is not the target."""

    def updates_at(self, timeline: Timeline, step: int) -> bool:
        return timeline.updates_at(step)

    @property
    def needs_data(self) -> bool:
        """Whether it is `calibrate`, in the place of `apply`, that takes the layers to a value."""
        return False

    def add_jobs(self, jobs: Jobs, layers: Sequence[nn.Module], value: Any) -> None:
        """Ask calibration to take the weight that `layers` share to `value`."""
        raise NotImplementedError

    def has_acted(self, layers: Sequence[SparseLayer]) -> bool:
        """False while a rule that needs data has had none."""
        return True

    @property
    def needs_total_steps(self) -> bool:
        return self.schedule is not None and self.schedule.needs_total_steps

    def timeline(self, total_steps: int | None) -> Timeline:
        return (self.schedule or Schedule()).timeline(total_steps)

    def agrees_with(self, other: Any) -> bool:
        """Whether the two would do the same to a weight that they both select."""
        return bool(replace(other, targets=self.targets, exclude=self.exclude) == self)

    @property
    def _initial(self) -> float | None:
        return None if self.schedule is None else self.schedule.initial

    def _check_common(self) -> None:
        self._check_targets()
        if self.exclude is None:
            object.__setattr__(self, "exclude", ())
        check_targets(self.exclude)
        if not isinstance(self.schedule, Schedule | None):
            raise ValueError(f"schedule must be a Schedule, found {self.schedule!r}")

    def _transforms_of(self, layers: Sequence[SparseLayer]) -> list[Any]:
        return [getattr(layer, self.slot) for layer in layers]
