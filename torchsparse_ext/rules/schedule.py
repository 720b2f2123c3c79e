"""When a rule takes effect."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

CURVES = ("cubic", "linear", "exponential")


@dataclass(frozen=True)
class Schedule:
    """Off before `start`, then from `initial` to the rule's target, which it reaches at `end`.

    The value changes at `start + j * every`. With no `end`, it is the target at once. An int counts
    finished optimizer steps, and a float is a share of `total_steps`. `curve` is "cubic", "linear",
    "exponential", or a function from the share of time gone to the share of the way made.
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
        if self.end is not None and _is_share(self.start) == _is_share(self.end):
            self._check_order(self.start, self.end)

    @property
    def needs_total_steps(self) -> bool:
        return any(map(needs_total_steps, self._times.values()))

    def timeline(self, total_steps: int | None) -> "Timeline":
        """In steps. Until `total_steps` is known, every share above zero lies in the far future."""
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


def _is_share(time: int | float) -> bool:
    return not isinstance(time, Integral)


def check_time(name: str, time: Any) -> None:
    is_number = isinstance(time, Real) and not isinstance(time, bool)
    if not is_number or not 0 <= time <= (math.inf if isinstance(time, Integral) else 1):
        raise ValueError(
            f"{name} must be a number of steps (an int) or a share of "
            f"total_steps (a float from 0.0 to 1.0), found {time!r}."
        )


def needs_total_steps(time: int | float) -> bool:
    return _is_share(time) and time > 0


def to_steps(time: int | float, total_steps: int | None) -> int:
    return round(time * (total_steps or 2**53)) if _is_share(time) else int(time)


@dataclass(frozen=True)
class Timeline:
    start: int
    end: int
    every: int
    curve: str | Callable[[float], float]
    total_steps: int | None = None

    def updates_at(self, step: int, *, endless: bool = False) -> bool:
        """With `endless`, updates keep their rhythm after the end."""
        within = self.start <= step and (endless or step < self.end)
        return step == self.end or (within and (step - self.start) % self.every == 0)

    def value(self, step: int, initial: float, target: float, origin: float = 0) -> float | None:
        """None while off. An exponential curve moves the distance from `origin` by equal ratios."""
        if step < self.start:
            return None
        if step >= self.end:
            return target
        gone = (step - self.start) // self.every * self.every / (self.end - self.start)
        if self.curve == "exponential":
            return origin + (initial - origin) * ((target - origin) / (initial - origin)) ** gone
        if callable(self.curve):
            made = float(self.curve(gone))
            if not -1e-9 <= made <= 1 + 1e-9:
                raise ValueError(f"Schedule: curve({gone:g}) must be from 0 to 1, found {made}.")
            made = min(max(made, 0), 1)
        else:
            made = gone if self.curve == "linear" else 1 - (1 - gone) ** 3
        return initial + (target - initial) * made
