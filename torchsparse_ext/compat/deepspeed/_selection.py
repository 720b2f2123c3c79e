"""Finds the modules that each group of a config selects."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from ...model.modules import first_names, unwrap
from ...utils.errors import warn
from ._techniques import SPARSE, TECHNIQUES
from .config import as_patterns, is_snip


class Selection(NamedTuple):
    """The names that one pattern of `modules` matches, and those of each related pattern."""

    technique: str
    options: dict[str, Any]  # the group's parameters and the shared ones
    names: list[str]
    related: list[list[str]]


def inner_model(model: nn.Module) -> nn.Module:
    """Return the model inside a DeepSpeed engine, or a parallel or compile wrapper."""
    inner = getattr(model, "module", None)
    return unwrap(inner if isinstance(inner, nn.Module) else model)


def is_module_compressible(module: nn.Module, mpu: Any = None) -> bool:
    parallel = () if mpu is None else (mpu.ColumnParallelLinear, mpu.RowParallelLinear)
    return isinstance(module, (nn.Linear, nn.Conv2d, nn.Embedding, nn.BatchNorm2d, *parallel))


def groups_in_use(config: Mapping[str, Any]) -> Iterator[tuple[str, Any, str, list[str]]]:
    """Yield (technique, options, pattern, related patterns) for each enabled `modules` pattern."""
    for technique in TECHNIQUES:
        shared = config[technique]["shared_parameters"]
        if not shared["enabled"] or (technique == SPARSE and is_snip(config)):
            continue
        for name, group in config[technique]["different_groups"].items():
            patterns = as_patterns(group["modules"])
            related = group["related_modules"] or [[]] * len(patterns)
            if len(related) != len(patterns):
                warn(
                    f"{technique}.different_groups.{name} has {len(patterns)} modules and "
                    f"{len(related)} lists of related_modules; the extra ones are ignored."
                )
            for pattern, others in zip(patterns, related, strict=False):
                yield technique, group["params"] | shared, pattern, as_patterns(others)


def select(
    model: nn.Module, config: Mapping[str, Any], mpu: Any = None, *, warn_unmatched: bool = False
) -> list[Selection]:
    names = first_names(model)
    candidates = [name for module, name in names.items() if is_module_compressible(module, mpu)]
    has_conv1d = any(type(module).__name__ == "Conv1D" for module in names)

    def matching(technique: str, pattern: str) -> list[str]:
        found = list(filter(re.compile(pattern).search, candidates))
        if warn_unmatched and not found:
            hint = "; call convert_conv1d_to_linear first" * has_conv1d
            warn(f"{technique}: {pattern!r} matches no module{hint}.")
        return found

    selections, taken = [], set()
    for technique, options, pattern, related in groups_in_use(config):
        found = matching(technique, pattern)
        for name in found:
            if (technique, name) in taken:
                raise ValueError(
                    f"{name}: {technique} selects it twice, the second time by {pattern!r}; "
                    "make the patterns narrower."
                )
            taken.add((technique, name))
        if found:
            lists = [matching(technique, other) for other in related]
            selections.append(Selection(technique, options, found, lists))
    return selections
