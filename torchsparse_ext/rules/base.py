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
    """A rule that acts on layers. This is all that the compressor knows of the techniques."""

    reads_weights: ClassVar[bool] = False  # `apply` ranks the weights, so they must be finite
    acts_on_inputs: ClassVar[bool] = False  # if so, tied layers each get their own transform
    exclude: Targets
    schedule: Schedule | None

    @property
    @abstractmethod
    def slot(self) -> str:
        """The attribute of a training layer that this rule fills."""

    @abstractmethod
    def new_transform(self, matrix: Tensor, previous: Any, index: int) -> Transform:
        """Return the transform for one [outputs, inputs] weight, or raise a ValueError.

        `previous` is what the slot holds already, and `index` this rule's place in the recipe.
        """

    def check_transforms(self, transforms: dict[str, Any]) -> None:
        """Raise a ValueError if the transforms, keyed by layer name, cannot reach the target."""

    @abstractmethod
    def value(self, timeline: Timeline, step: int) -> Any:
        """Return the sparsity or bit width that the schedule asks for after `step` steps."""

    @abstractmethod
    def apply(self, layers: Sequence[SparseLayer], value: Any) -> None: ...

    @abstractmethod
    def stands_at(self, layers: Sequence[SparseLayer], value: Any) -> bool:
        """Return whether applying `value` can be skipped, as the layers already have it."""

    @abstractmethod
    def shortfall(self, layers: Sequence[SparseLayer]) -> str | None:
        """Describe how far the layers are from the target, or return None if they are on it."""

    def updates_at(self, timeline: Timeline, step: int) -> bool:
        return timeline.updates_at(step)

    @property
    def needs_data(self) -> bool:
        """Whether the rule takes effect in `calibrate` instead of in `apply`."""
        return False

    def add_jobs(self, jobs: Jobs, layers: Sequence[nn.Module], value: Any) -> None:
        """Ask calibration to take the weight that `layers` share to `value`."""
        raise NotImplementedError

    def has_acted(self, layers: Sequence[SparseLayer]) -> bool:
        """Return False if the rule needs data and has not been calibrated yet."""
        return True

    @property
    def needs_total_steps(self) -> bool:
        return self.schedule is not None and self.schedule.needs_total_steps

    def timeline(self, total_steps: int | None) -> Timeline:
        return (self.schedule or Schedule()).timeline(total_steps)

    def agrees_with(self, other: Any) -> bool:
        """Return whether the two rules differ only in which layers they select."""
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
