"""How important each weight is. A new criterion is one class in one file, listed here."""

from collections.abc import Mapping
from typing import Any

from .base import Criterion
from .calibrated import Calibrated, Choice
from .magnitude import Magnitude
from .movement import Movement
from .pst import PST
from .refit import Refit
from .snip_momentum import SnipMomentum
from .sparsegpt import SparseGPT
from .wanda import Wanda

__all__ = [
    "CRITERIA",
    "PST",
    "Calibrated",
    "Choice",
    "Criterion",
    "Magnitude",
    "Movement",
    "Refit",
    "SnipMomentum",
    "SparseGPT",
]

CRITERIA: dict[str, type[Criterion]] = {
    criterion.name: criterion
    for criterion in (Magnitude, Movement, SnipMomentum, PST, Wanda, SparseGPT, Refit)
}


def parse_criterion(criterion: Any) -> Criterion:
    """From a criterion, its name, or what its `to_json` gave."""
    if isinstance(criterion, Criterion):
        return criterion
    options = dict(criterion) if isinstance(criterion, Mapping) else {"type": criterion}
    name = options.pop("type", None)
    if not isinstance(name, str) or name.lower() not in CRITERIA:
        raise ValueError(f"unknown criterion {name!r}; choose from {', '.join(CRITERIA)}")
    try:
        return CRITERIA[name.lower()](**options)
    except TypeError:
        raise ValueError(f"criterion {name!r} does not take the options {options}") from None
