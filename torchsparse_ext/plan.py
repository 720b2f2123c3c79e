"""Checks a whole recipe against a whole model, and prepares what it will change."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from .errors import located
from .nn.kinds import Kind, kind_of
from .nn.sparse import check_finite
from .rules import Rule, as_list
from .survey import Tie
from .transform import Transform


@dataclass
class Assignment:
    """A rule, the weights that it governs, and the transform that each of them gets."""

    rule: Rule
    ties: list[Tie]
    transforms: list[Transform]


def plan(rules: Sequence[Rule], ties: list[Tie]) -> list[Assignment]:
    """Raises a ValueError for any rule that cannot be carried out. The model is not touched."""
    assignments = []
    taken: dict[tuple[str, str], tuple[Rule, list[str]]] = {}
    skipped: dict[str, str] = {}
    for index, rule in enumerate(rules):
        assignment = Assignment(rule, [], [])
        for tie, names in _select(rule, ties, skipped):
            earlier, earlier_names = taken.setdefault((rule.slot, tie.name), (rule, names))
            if earlier_names is names:
                assignment.ties.append(tie)
                assignment.transforms.append(_new_transform(rule, index, tie))
            elif shared := set(names) & set(earlier_names):
                raise ValueError(
                    f"{shared.pop() or 'the model'}: selected by both {earlier} and {rule}; "
                    "exclude it from one of them."
                )
            elif not rule.agrees_with(earlier):
                raise ValueError(
                    f"{names[0]}: tied to {earlier_names[0]}, but {rule} and {earlier} treat them "
                    "differently; a tied weight takes one rule of each kind."
                )
        if assignment.ties:
            assignments.append(assignment)
    if skipped:
        name, reason = next(iter(skipped.items()))
        more = f" (and {len(skipped) - 1} more; see report(model))" if len(skipped) > 1 else ""
        warnings.warn(f"{name} stays dense: {reason}{more}.", stacklevel=4)
    return assignments


def _select(rule: Rule, ties: list[Tie], skipped: dict[str, str]) -> list[tuple[Tie, list[str]]]:
    """The ties that the rule can compress, each with the names by which it was chosen."""
    for target in as_list(rule.targets):
        if not any(tie.matching(target) for tie in ties):
            examples = ", ".join(repr(tie.name) for tie in ties[:3]) or "none at all"
            what = target.__name__ if isinstance(target, type) else repr(target)
            raise ValueError(
                f"{rule}: {what} matches no layer; this model's layers include {examples}."
            )
    for target in as_list(rule.exclude):
        if not isinstance(target, type) and not any(tie.matching(target) for tie in ties):
            warnings.warn(f"{rule}: exclude {target!r} matches no layer.", stacklevel=5)

    selected, blocked = [], {}
    for tie in ties:
        excluded = tie.matching(rule.exclude)
        names = [name for name in tie.matching(rule.targets) if name not in excluded]
        if names and excluded:
            raise ValueError(
                f"{names[0]}: tied to {excluded[0]}, which {rule} excludes; "
                "select both or exclude both."
            )
        if names and tie.obstacle:
            blocked[tie.name or "the model"] = tie.obstacle
        elif names:
            selected.append((tie, names))
    if not selected:
        why = "; ".join(f"{name}: {reason}" for name, reason in list(blocked.items())[:3])
        raise ValueError(f"{rule} leaves no layer to compress: {why or 'all are excluded'}.")
    skipped |= blocked
    return selected


def _new_transform(rule: Rule, index: int, tie: Tie) -> Transform:
    layer = tie.layers[0]
    weight = cast(Tensor, layer.weight)
    with located(tie.name):
        if weight.is_meta:
            raise ValueError("its weight is on the meta device; load the weights first")
        check_finite(weight)
        matrix = cast(Kind, kind_of(layer)).to_matrix(weight.detach())
        return rule.new_transform(matrix, getattr(layer, rule.slot, None), index)
