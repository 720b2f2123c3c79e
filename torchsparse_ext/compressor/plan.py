"""Checks a whole recipe against a whole model, and prepares what it will change."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from torch import Tensor, nn

from ..distributed import is_sharded
from ..model.ties import Tie, find_ties
from ..nn import SparseLayer
from ..nn.convert import add_transform, make_sparse, why_probe_fails
from ..nn.kind import kind_of, matrix_of, why_not_basic
from ..nn.sharded import matrix_sharding, placeholder_matrix
from ..nn.sparse import check_finite
from ..pruning import StructuredPattern
from ..rules import LayerRule
from ..shrinking.dependents import DependentFinder
from ..transform import Transform
from ..utils.errors import located, warn
from ..utils.paging import page_module_
from ..utils.targets import as_list, describe


@dataclass(eq=False)
class Assignment:
    """A rule, the weights that it selects, and the transform that each of them gets."""

    rule: LayerRule
    ties: list[Tie] = field(default_factory=list)
    transforms: list[Transform] = field(default_factory=list)
    tied_layers: list[nn.Module] = field(default_factory=list)  # become training layers with them

    @property
    def owners(self) -> list[SparseLayer]:
        """The layers that hold the transforms, once they are installed."""
        return [cast(SparseLayer, tie.layers[0]) for tie in self.ties]

    def value(self, step: int, total_steps: int | None) -> Any:
        """Return the sparsity or bit width that the rule asks for after `step` steps."""
        with located(str(self.rule)):
            return self.rule.value(self.rule.timeline(total_steps), step)

    def install(self) -> None:
        """Turn the layers into training layers, and hand the transforms over to them."""
        for layer in self.tied_layers:
            make_sparse(layer)
        for tie, transform in zip(self.ties, self.transforms, strict=True):
            add_transform(tie.layers, self.rule.slot, transform)
        self.transforms.clear()


def plan(rules: Sequence[LayerRule], model: nn.Module) -> list[Assignment]:
    """Match each rule to its weights, or raise a ValueError. The model is not changed."""
    ties, finder, assignments = find_ties(model), DependentFinder(model), []
    taken: dict[tuple[str, str], tuple[LayerRule, list[str]]] = {}
    skipped: dict[str, str] = {}
    for index, rule in enumerate(rules):
        assignment = Assignment(rule)
        for tie, names in _select(rule, _untied(ties) if rule.acts_on_inputs else ties, skipped):
            earlier, earlier_names = taken.setdefault((rule.slot, tie.name), (rule, names))
            if earlier_names is names:
                assignment.ties.append(tie)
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
            _add_transforms(assignment, index, finder)
            chosen = {tie.name for tie in assignment.ties}
            assignment.tied_layers = [
                m for t in ties if chosen & t.members.keys() for m in t.layers
            ]
            assignments.append(assignment)
    if skipped:
        name, reason = next(iter(skipped.items()))
        more = f" (and {len(skipped) - 1} more; see report(model))" if len(skipped) > 1 else ""
        warn(f"{name} stays dense: {reason}{more}.")
    return assignments


def _untied(ties: list[Tie]) -> list[Tie]:
    """Return a tie for each single layer, leaving out those whose inputs are indices."""
    return [
        replace(tie, members={name: m for name, m in tie.members.items() if m is layer})
        for tie in ties
        for layer in tie.layers
        if not ((kind := kind_of(layer)) and kind.takes_indices)
    ]


def _select(
    rule: LayerRule, ties: list[Tie], skipped: dict[str, str]
) -> list[tuple[Tie, list[str]]]:
    """Return the ties that the rule can compress, each with the names by which it was chosen."""
    for target in as_list(rule.targets):
        if not any(tie.matching(target) for tie in ties):
            examples = ", ".join(repr(tie.name) for tie in ties[:3]) or "none at all"
            raise ValueError(
                f"{rule}: {describe(target)} matches no layer; "
                f"this model's layers include {examples}."
            )
    for target in as_list(rule.exclude):
        if not isinstance(target, type) and not any(tie.matching(target) for tie in ties):
            warn(f"{rule}: exclude {target!r} matches no layer.")

    selected, blocked = [], {}
    for tie in ties:
        excluded = tie.matching(rule.exclude)
        names = [name for name in tie.matching(rule.targets) if name not in excluded]
        if names and excluded:
            raise ValueError(
                f"{names[0]}: tied to {excluded[0]}, which {rule} excludes; "
                "select both or exclude both."
            )
        if names and (obstacle := tie.obstacle or _why_left_out(rule, tie)):
            blocked[tie.name or "the model"] = obstacle
        elif names:
            selected.append((tie, names))
    if not selected:
        why = "; ".join(f"{name}: {reason}" for name, reason in list(blocked.items())[:3])
        raise ValueError(f"{rule} leaves no layer to compress: {why or 'all are excluded'}.")
    skipped |= blocked
    return selected


def _why_left_out(rule: LayerRule, tie: Tie) -> str | None:
    """Return why the rule cannot take a layer that is not basic. For a basic one, that raises."""
    if not (unusual := next(filter(None, map(why_not_basic, tie.layers)), None)):
        return None
    if isinstance(getattr(rule, "pattern", None), StructuredPattern):
        return f"it cannot be shrunk, as {unusual}"
    if not is_sharded((layer := tie.layers[0]).weight):
        try:
            rule.new_transform(matrix_of(layer).to("meta"), None, 0)
        except ValueError as error:
            return str(error).rstrip(".")
    return why_probe_fails(tie.layers)


def _add_transforms(assignment: Assignment, index: int, finder: DependentFinder) -> None:
    rule, ties = assignment.rule, assignment.ties
    cuts: list[Any] = [()] * len(ties)
    if isinstance(pattern := getattr(rule, "pattern", None), StructuredPattern):
        with located(str(rule)):
            named = finder.named_dependents(pattern, [tie.layers[0] for tie in ties])
        cuts = [
            finder.find(pattern, tie.name, tie.layers[0], dependents)
            for tie, dependents in zip(ties, named, strict=True)
        ]
    for tie, cut in zip(ties, cuts, strict=True):
        layer = tie.layers[0]
        with located(tie.name):
            check_finite(cast(Tensor, layer.weight))
            matrix = placeholder_matrix(layer) if is_sharded(layer.weight) else matrix_of(layer)
            transform = rule.new_transform(matrix, getattr(layer, rule.slot, None), index, *cut)
            if is_sharded(layer.weight):
                transform.match_sharding_(matrix_sharding(layer), from_first_rank=True)
        page_module_(transform)
        assignment.transforms.append(transform)
    rule.check_transforms({t.name: new for t, new in zip(ties, assignment.transforms, strict=True)})
