"""Schedules: when a rule starts, and how its sparsity or bit width moves to the target."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

CURVES = ("cubic", "linear", "exponential")


@dataclass(frozen=True)
class Schedule:
    """Move a rule's value from `initial` at `start` to the rule's target at `end`.

    The rule is off before `start`, and its value is updated every `every` steps. With no `end`, it
    jumps to the target at `start`. An int counts finished optimizer steps, and a float is a
    fraction of `total_steps`. `curve` is "cubic", "linear", "exponential", or a function from the
    elapsed fraction of the time to the fraction of the change, both from 0 to 1.
    """

    start: int | float = 0
    end: int | float | None = None
    _: KW_ONLY
    every: int | float = 1
    initial: float | None = None
    curve: str | Callable[[float], float] = "cubic"

    def __post_init__(self) -> None:
        for name, time in self._times.items():
            check_time(f"Schedule: {name}", time)
        if self.every == 0:
            raise ValueError("Schedule: every must be above zero.")
        if not callable(self.curve) and self.curve not in CURVES:
            raise ValueError(
                f"Schedule: unknown curve {self.curve!r}; use {', '.join(CURVES)} or a function."
            )
        if self.end is None and self.initial is not None:
            raise ValueError(
                "Schedule: initial needs an end to move towards; give both or neither."
            )
        if self.end is not None and _is_fraction(self.start) == _is_fraction(self.end):
            self._check_order(self.start, self.end)

    @property
    def needs_total_steps(self) -> bool:
        return any(map(needs_total_steps, self._times.values()))

    def timeline(self, total_steps: int | None) -> "Timeline":
        """Resolve fractions to steps. While `total_steps` is None, they lie in the far future."""
        start, every = to_steps(self.start, total_steps), to_steps(self.every, total_steps)
        end = start if self.end is None else to_steps(self.end, total_steps)
        if total_steps is not None:
            self._check_order(start, end)
        return Timeline(start, max(start, end), max(every, 1), self.curve, total_steps)

    @property
    def _times(self) -> dict[str, int | float]:
        end = {} if self.end is None else {"end": self.end}
        return {"start": self.start, **end, "every": self.every}

    def _check_order(self, start: float, end: float) -> None:
        if end < start:
            raise ValueError(f"Schedule: end ({end}) comes before start ({start}).")


def _is_fraction(time: int | float) -> bool:
    return not isinstance(time, Integral)


def check_time(name: str, time: Any) -> None:
    """Raise unless `time` is a number of steps, or a fraction of `total_steps`."""
    is_number = isinstance(time, Real) and not isinstance(time, bool)
    if not is_number or not 0 <= time <= (math.inf if isinstance(time, Integral) else 1):
        raise ValueError(
            f"{name} must be a number of steps (an int) or a fraction of "
            f"total_steps (a float from 0.0 to 1.0), found {time!r}."
        )


def needs_total_steps(time: int | float) -> bool:
    return _is_fraction(time) and time > 0


def to_steps(time: int | float, total_steps: int | None) -> int:
    return round(time * (total_steps or 2**53)) if _is_fraction(time) else int(time)


@dataclass(frozen=True)
class Timeline:
    """A schedule whose times are all whole numbers of steps."""

    start: int
    end: int
    every: int
    curve: str | Callable[[float], float]
    total_steps: int | None = None

    def updates_at(self, step: int, *, endless: bool = False) -> bool:
        """Return whether the value is updated at `step`. `endless` continues past the end."""
        within = self.start <= step and (endless or step < self.end)
        return step == self.end or (within and (step - self.start) % self.every == 0)

    def value(self, step: int, initial: float, target: float, origin: float = 0) -> float | None:
        """Return the scheduled value, or None before the start.

        An exponential curve multiplies the distance from `origin` by the same ratio at each step.
        """
        if step < self.start:
            return None
        if step >= self.end:
            return target
        elapsed = (step - self.start) // self.every * self.every / (self.end - self.start)
        if self.curve == "exponential":
            return origin + (initial - origin) * ((target - origin) / (initial - origin)) ** elapsed
        if callable(self.curve):
            done = float(self.curve(elapsed))
            if not -1e-9 <= done <= 1 + 1e-9:
                raise ValueError(f"Schedule: curve({elapsed:g}) must be from 0 to 1, found {done}.")
            done = min(max(done, 0), 1)
        else:
            done = elapsed if self.curve == "linear" else 1 - (1 - elapsed) ** 3
        return initial + (target - initial) * done
