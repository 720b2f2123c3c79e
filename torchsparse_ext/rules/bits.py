"""The base of the two quantization rules: a bit width that falls on a schedule."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from ..nn import SparseLayer
from .base import LayerRule
from .schedule import Timeline


class BitsRule(LayerRule):
    bits: int

    def stands_at(self, layers: Sequence[SparseLayer], value: Any) -> bool:
        return False  # it is cheap to apply again, which changes nothing

    def shortfall(self, layers: Sequence[SparseLayer]) -> str | None:
        bits = int(self._transforms_of(layers)[0].bits)
        if bits == self.bits:
            return None
        return f"{f'{bits} bits' if bits else 'no quantization'}, short of {self.bits} bits"

    def _bits_at(self, timeline: Timeline, step: int) -> int:
        """Return the bit width after `step` steps, or 0 before the schedule starts."""
        bits = timeline.value(step, self._initial or max(8, self.bits), self.bits)
        return 0 if bits is None else math.ceil(bits - 1e-9)

    def _check_common(self) -> None:
        super()._check_common()
        if isinstance(self.bits, Integral) and not isinstance(self.bits, bool):
            object.__setattr__(self, "bits", int(self.bits))

    def _check_initial(self) -> None:
        initial = self._initial
        if initial is not None and not (
            isinstance(initial, int | float) and self.bits <= initial <= 8
        ):
            raise ValueError(
                f"{self}: initial must be from {self.bits} to 8 bits, found {initial!r}."
            )
