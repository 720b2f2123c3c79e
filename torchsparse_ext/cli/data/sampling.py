"""Draws a random sample from data of any size, and splits it so that none is used twice."""

import heapq
import random
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item", bound=Hashable)

_HELD_OUT_SHARE = 0.2  # at most, unless calibration has all that it wants


class Amount(NamedTuple):
    """How much data to take: so many `examples`, or fewer once their sizes add up to `size`."""

    examples: int
    size: float = float("inf")

    def first_of(self, items: Sequence[Item], size_of: Callable[[Item], int]) -> list[Item]:
        taken, total = [], 0
        for item in items[: self.examples]:
            if total >= self.size:
                break
            taken.append(item)
            total += size_of(item)
        return taken


class Split(Generic[Item]):
    """Held-out examples, and the others, of which calibration takes the first."""

    def __init__(
        self,
        items: Sequence[Item],
        calibration: Amount,
        held_out: Amount,
        size_of: Callable[[Item], int],
        index: Callable[[list[Item]], Container[Item]] = set,
    ) -> None:
        """`index` makes of some items a container that has whatever repeats them."""
        wanted = len(calibration.first_of(items, size_of))
        spare = max(len(items) - wanted, int(_HELD_OUT_SHARE * len(items)))
        # Taken from the front, so that they are the same however large the sample.
        self.calibration = list(items[: min(wanted, len(items) - spare)])
        seen, later = index(self.calibration), items[len(self.calibration) :]
        unseen = [item for item in dict.fromkeys(later) if item not in seen]
        self.held_out = held_out.first_of(unseen, size_of)
        if not self.held_out:  # they all repeat the others
            self.calibration = list(items[:wanted])
        kept_back = index(self.held_out)
        self.training = [item for item in items if item not in kept_back]


def draw(items: Iterable[Item], count: int, *, from_end: bool = False) -> list[Item]:
    """Return up to `count` items in random order, holding no more. A larger draw starts alike.

    A draw `from_end` of that order shares as few items with an ordinary one as it can.
    """
    generator = random.Random(0)
    take = heapq.nlargest if from_end else heapq.nsmallest
    return take(count, items, key=lambda _: generator.random())
