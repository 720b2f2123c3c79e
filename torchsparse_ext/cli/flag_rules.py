"""Checks the flags that select a compression, and turns them into rules."""

from dataclasses import dataclass, fields
from typing import Any

from torch import nn

from ..pruning import check_sparsity, parse_pattern
from ..recommendation.defaults import Choices, default_plan
from ..recommendation.recipe import Recipe
from ..recommendation.roles import find_roles
from ..recommendation.settings import rules_of
from ..utils.errors import located
from ..utils.text import parse_percentage


@dataclass(frozen=True)
class Flags:
    """The values of the flags that select a compression. None means that a flag was not given."""

    bits: int | None
    group_size: int | None
    sparsity: str | None
    embedding_bits: int | None
    activation_bits: int | None

    def __post_init__(self) -> None:
        if self.activation_bits == 1:
            raise ValueError("--activation-bits: give 2 to 8, or 0 to keep floats; found 1.")
        is_pruned = self._pruning().get("sparsity")
        if not (is_pruned or self.activation_bits) and self.bits == self.embedding_bits == 0:
            raise ValueError("these flags leave nothing to do; give --bits or --sparsity.")

    @property
    def given(self) -> list[str]:
        """The names of the flags that were given, as typed on the command line."""
        names = [field.name for field in fields(self) if getattr(self, field.name) is not None]
        return [f"--{name.replace('_', '-')}" for name in names]

    @property
    def choices(self) -> Choices:
        return Choices(
            bits=self.bits,
            group_size=self.group_size,
            embedding_bits=self.embedding_bits,
            activation_bits=self.activation_bits,
            **self._pruning(),
        )

    def rules(self, model: nn.Module, calibrated: bool) -> Recipe:
        """Return the rules for `model`. With calibration data, they are fitted to it."""
        roles = find_roles(model)
        rules = rules_of(default_plan(roles, self.choices, calibrated), roles)
        if not rules or (self.embedding_bits and not roles.ends):
            raise ValueError(
                f"{type(model).__name__} has no token embedding that can be compressed; "
                "leave --embedding-bits out, and give --bits or --sparsity."
            )
        return rules

    def _pruning(self) -> dict[str, Any]:
        """Parse --sparsity into keyword arguments of `Choices`."""
        if self.sparsity is None:
            return {}
        with located("--sparsity"):
            if ":" in self.sparsity:
                pattern = parse_pattern(self.sparsity)
                return {"sparsity": pattern.full_sparsity, "pattern": str(pattern)}
            try:
                sparsity = parse_percentage(self.sparsity)
                sparsity = float(self.sparsity) if sparsity is None else sparsity
            except ValueError:
                raise ValueError(f"write it as 0.5, 50% or 2:4, found {self.sparsity!r}") from None
            check_sparsity("it", sparsity, parse_pattern("unstructured"))
        return {"sparsity": sparsity}
