"""The pruning rule."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from ..errors import located
from ..nn import SparseLayer
from ..pruning import (
    SCOPES,
    Criterion,
    Pattern,
    Pruning,
    check_sparsity,
    count_to_prune,
    parse_criterion,
    parse_pattern,
    update_masks,
)
from ..schedule import Schedule, Timeline
from .base import Rule, Targets


@dataclass(frozen=True)
class Prune(Rule):
    """Zeroes the share `sparsity` of the weights of `targets`, those that score lowest.

    `pattern` is "unstructured", "N:M" (N kept of each M inputs; `sparsity` may be left out) or
    "RxC" (blocks of R outputs by C inputs). `scope` is what gets ranked together: each "layer",
    each "row", or all of the rule's layers under "global".
    """

    slot, reads_weights = "pruning", True
    targets: Targets
    sparsity: float | None = None
    _: KW_ONLY
    criterion: str | Criterion = "magnitude"
    pattern: str | Pattern = "unstructured"
    scope: str = "layer"
    schedule: Schedule | None = None
    exclude: Targets = ()

    def __post_init__(self) -> None:
        with located(str(self)):
            self._check_common()
            parse_criterion(self.criterion)
            pattern = parse_pattern(self.pattern)
            if self.scope not in SCOPES:
                raise ValueError(f"unknown scope {self.scope!r}; choose from {', '.join(SCOPES)}")
            full = pattern.full_sparsity
            if self.sparsity is None and full is None:
                raise ValueError(f"pattern '{pattern}' needs a sparsity, such as 0.9")
            target = check_sparsity(
                "sparsity", full if self.sparsity is None else self.sparsity, pattern
            )
            if full not in (None, target):
                raise ValueError(
                    f"pattern '{pattern}' has sparsity {full:g}, found {target:g}; leave it out"
                )
            object.__setattr__(self, "sparsity", target)
            if check_sparsity("initial", self._initial or 0, pattern) > target:
                raise ValueError(
                    f"initial ({self._initial}) is above the sparsity ({target:g}) that it rises to"
                )

    def new_transform(self, matrix: Tensor, previous: Pruning | None, index: int) -> Pruning:
        criterion, pattern = parse_criterion(self.criterion), parse_pattern(self.pattern)
        pruning = Pruning(matrix, criterion, pattern, self.scope)
        pruning.pool = index
        if previous is not None:
            pruning.mask.copy_(previous.mask)
            pruning.sparsity = previous.sparsity
        return pruning

    def value(self, timeline: Timeline, step: int) -> float | None:
        return timeline.value(step, self._initial or 0.0, self.sparsity or 0.0, origin=1)

    def apply(self, layers: Sequence[SparseLayer], value: float | None) -> None:
        if value is not None:
            update_masks([(p, layer.matrix()) for layer in layers if (p := layer.pruning)], value)

    def shortfall(self, layers: Sequence[SparseLayer]) -> str | None:
        prunings = [layer.pruning for layer in layers if layer.pruning]
        total = sum(pruning.mask.numel() for pruning in prunings)
        pruned = sum(pruning.count_pruned() for pruning in prunings)
        if pruned >= count_to_prune(prunings, self.sparsity or 0.0):
            return None
        return f"sparsity {pruned / total:.3g}, short of {self.sparsity:g}"
