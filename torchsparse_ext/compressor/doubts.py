"""What a compressor warns of as it starts, and as it finishes."""

import warnings
from collections.abc import Container, Iterator, Sequence
from typing import Any

from torch import nn

from ..plan import Assignment
from ..pruning import Pruning, count_to_prune


def warn_of_lost_zeros(assignments: Sequence[Assignment], values: Sequence[Any]) -> None:
    """For a second round of compression, which would undo the first."""
    for assignment, value in zip(assignments, values, strict=True):
        for tie, transform in zip(assignment.ties, assignment.transforms, strict=True):
            if not isinstance(transform, Pruning) or transform.scope == "global" or value is None:
                break
            if not transform.is_meta and transform.count_pruned() > count_to_prune(
                [transform], value
            ):
                warnings.warn(
                    f"{tie.name}: it has sparsity {transform.sparsity:.3g}, and {assignment.rule} "
                    f"now asks for {value:.3g}, so pruned weights return; give its schedule that "
                    "sparsity as initial.",
                    stacklevel=5,
                )
                return


def final_doubts(
    assignment: Assignment, present: Container[nn.Module], steps: int
) -> Iterator[str]:
    """`present` are the training layers that the model still has."""
    rule, layers = assignment.rule, assignment.owners
    for tie in assignment.ties:
        if tie.layers[0] not in present:
            yield f"{tie.name} was replaced after compress(), so {rule} has not acted on it."
    if shortfall := rule.shortfall(layers):
        hint = "" if steps else " It was never stepped: see attach()."
        if rule.needs_data:
            hint = " It moves only in calibrate(); call that at the end of its schedule."
        yield f"{rule} has not reached its target: after {steps} steps it has {shortfall}.{hint}"
    prunings = [t for layer in layers if isinstance(t := getattr(layer, rule.slot), Pruning)]
    if steps and prunings and not any(p.criterion.has_learned(p) for p in prunings):
        yield (
            f"{rule}: its criterion has learned nothing in {steps} steps, so magnitude "
            "chose the masks; attach() the optimizer, and see that gradients reach them."
        )
