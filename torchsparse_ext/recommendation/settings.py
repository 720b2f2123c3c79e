"""How each layer is to be compressed, and the rules that say so."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..rules import LayerRule, Prune, Quantize, QuantizeActivations
from .recipe import Recipe
from .roles import Roles, takes_indices

# A whole number between dots, such as the index of a block.
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True)
class Setting:
    """The compression of one weight. A bit width of 0 keeps floats."""

    bits: int = 0
    group_size: int | None = None
    activation_bits: int = 0
    sparsity: float = 0.0
    pattern: str = "unstructured"
    is_calibrated: bool = False  # whether it is pruned and rounded by what calibration data shows

    def quantize_rule(self, is_causal_lm: bool, targets: Any = "") -> Quantize:
        """Return a rule on the full-range grid, or else one that is asymmetric from 2 to 7 bits.

        Rounded to nearest, the asymmetric grid is the more accurate. But at 4 bits, the full range
        is all that GGUF's Q4_0 can hold, and at 8 bits only its scales always fit Q8_0. Wide,
        sparse groups are symmetric, which is faster.
        """
        rounding = "nearest" if not self.is_calibrated else "refit" if is_causal_lm else "gptq"
        rule = Quantize(targets, self.bits, group_size=self.group_size, rounding=rounding)
        if self.bits == 1 or (self.bits == 8 and self.group_size is None):
            return rule
        if is_causal_lm and (self.bits in (4, 8) or self.is_calibrated):
            return replace(rule, grid="full_range")
        is_sparse = self.sparsity > 0 and (self.group_size or 0) >= 128
        return replace(rule, symmetric=self.bits == 8 or is_sparse)

    def rules(self, is_causal_lm: bool) -> Iterator[Any]:
        """Yield the rules for this setting, each of which selects every layer."""
        if self.sparsity:
            criterion = "refit" if self.is_calibrated else "magnitude"
            yield Prune("", self.sparsity, pattern=self.pattern, criterion=criterion)
        if self.bits:
            yield self.quantize_rule(is_causal_lm)
        if self.activation_bits:
            yield QuantizeActivations("", self.activation_bits, symmetric=False)


Plan = dict[str, Setting]  # by the first name of each weight


def rules_of(plan: Plan, roles: Roles) -> Recipe:
    """Return one rule for each way in which some layers are treated."""
    selected: dict[LayerRule, list[str]] = defaultdict(list)
    rules = {setting: list(setting.rules(roles.is_causal_lm)) for setting in set(plan.values())}
    for name, setting in plan.items():
        for rule in rules[setting]:
            for member, layer in roles.ties[name].members.items():
                if not rule.acts_on_inputs or _can_round_inputs(layer):
                    selected[rule].append(member)
    names = [member for tie in roles.ties.values() for member in tie.members]
    order: list[type] = [Prune, Quantize, QuantizeActivations]
    return Recipe(
        replace(rule, targets=patterns_for(selected[rule], names))  # type: ignore[type-var]
        for rule in sorted(selected, key=lambda rule: order.index(type(rule)))
    )


def _can_round_inputs(layer: nn.Module) -> bool:
    """One range for a whole recording is too coarse for the convolutions that read it."""
    return not (takes_indices(layer) or isinstance(layer, nn.Conv1d))


def patterns_for(chosen: Collection[str], names: Collection[str]) -> list[str]:
    """Return few regular expressions that match just the `chosen` ones of a model's `names`."""
    families: dict[str, list[str]] = defaultdict(list)
    for name in names:
        families[_INDEX.sub("0", name)].append(name)
    patterns, wanted = [], set(chosen)
    for family in families.values():
        if wanted.issuperset(family):
            patterns.append(r"\d+".join(map(re.escape, _INDEX.split(family[0]))))
            continue
        indices = defaultdict(list)
        for name in filter(wanted.__contains__, family):
            indices[tuple(_INDEX.split(name, maxsplit=1))].append(_INDEX.findall(name)[0])
        for parts, found in indices.items():
            patterns.append(f"({'|'.join(found)})".join(map(re.escape, parts)))
    return [f"^{pattern}$" for pattern in patterns]
