"""The pruning rule."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor, nn

from ..calibration.jobs import Jobs
from ..nn import SparseLayer
from ..pruning import SCOPES, Member, Pruning, StructuredPruning, count_to_prune, update_masks
from ..pruning.criteria import CRITERIA, Calibrated, Criterion
from ..pruning.patterns import STRUCTURED, Pattern, StructuredPattern, check_sparsity, parse_pattern
from ..utils.errors import located
from ..utils.targets import Targets
from .base import LayerRule
from .schedule import Schedule, Timeline


@dataclass(frozen=True)
class Prune(LayerRule):
    """Zeroes the share `sparsity` of the weights of `targets`, those that score lowest.

    `criterion` is "magnitude", "movement", "snip_momentum" or "pst"; or "wanda", "sparsegpt" or
    "refit", which prune only in `Compressor.calibrate`; or an object with options.
    `pattern` is "unstructured", "N:M" (N kept of each M inputs; `sparsity` may be left out), "RxC"
    (blocks of R outputs by C inputs), or `Rows`, `Heads` or `Channels`. `scope` is what gets ranked
    together: each "layer", each "row", or all of the rule's layers under "global".
    """

    reads_weights = True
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
            criterion = CRITERIA.parse(self.criterion)
            if isinstance(self.pattern, str) and self.pattern.lower() in STRUCTURED:
                object.__setattr__(self, "pattern", STRUCTURED[self.pattern.lower()]())
            pattern = parse_pattern(self.pattern)
            criterion.check_pattern(pattern)
            if self.scope not in SCOPES:
                raise ValueError(f"unknown scope {self.scope!r}; choose from {', '.join(SCOPES)}")
            if self.scope == "row" and isinstance(pattern, StructuredPattern):
                raise ValueError(
                    f"scope 'row' has no meaning for whole {pattern}; use 'layer' or 'global'"
                )
            full = pattern.full_sparsity
            if self.sparsity is None and full is None:
                raise ValueError(f"pattern '{pattern}' needs a sparsity, such as 0.9")
            given = full if self.sparsity is None else self.sparsity
            target = check_sparsity("sparsity", given, pattern)
            if full not in (None, target):
                raise ValueError(
                    f"pattern '{pattern}' has sparsity {full:g}, found {target:g}; leave it out"
                )
            object.__setattr__(self, "sparsity", target)
            if check_sparsity("initial", self._initial or 0, pattern) > target:
                raise ValueError(
                    f"initial ({self._initial}) is above the sparsity ({target:g}) that it rises to"
                )

    @property
    def slot(self) -> str:
        return self.pattern.slot if isinstance(self.pattern, StructuredPattern) else "pruning"

    @property
    def needs_data(self) -> bool:
        return isinstance(CRITERIA.parse(self.criterion), Calibrated)

    def add_jobs(self, jobs: Jobs, layers: Sequence[nn.Module], value: float | None) -> None:
        if not value:
            return
        pruning = getattr(layers[0], self.slot)
        jobs.of(layers).sparsities[pruning] = value
        if pruning.pattern.is_structured and pruning.criterion.needs_targets:
            for reader in (m.module for m in pruning.dependents if m.side == "inputs"):
                jobs.of([reader]).sparsities[pruning] = value

    def has_acted(self, layers: Sequence[SparseLayer]) -> bool:
        prunings = self._transforms_of(layers)
        has_work = self.needs_data and count_to_prune(prunings, self.sparsity or 0.0)
        return not has_work or any(pruning.count_pruned() for pruning in prunings)

    def new_transform(
        self,
        matrix: Tensor,
        previous: Pruning | None,
        index: int,
        units: int = 0,
        dependents: Sequence[Member] = (),
    ) -> Pruning:
        """For a structured pattern, `units` and `dependents` come from analysing the model."""
        criterion, pattern = CRITERIA.parse(self.criterion), parse_pattern(self.pattern)
        pruning: Pruning
        if isinstance(pattern, StructuredPattern):
            pruning = StructuredPruning(matrix, criterion, pattern, self.scope, units, dependents)
        else:
            pruning = Pruning(matrix, criterion, pattern, self.scope)
        pruning.pool, pruning.target = index, self.sparsity
        if previous is not None:
            pruning.continue_from_(previous)
        return pruning

    def check_transforms(self, transforms: dict[str, Pruning]) -> None:
        sparsity, prunings = self.sparsity or 0.0, list(transforms.values())
        if self.scope == "global":
            total = sum(pruning.mask.numel() for pruning in prunings)
            least = len(prunings) if isinstance(self.pattern, StructuredPattern) else 1
            emptied = [str(self)] * (total - count_to_prune(prunings, sparsity) < least)
        else:
            emptied = [
                name
                for name, pruning in transforms.items()
                if count_to_prune([pruning], sparsity) == pruning.mask.numel()
            ]
        if emptied:
            raise ValueError(
                f"{emptied[0] or 'the model'}: sparsity {sparsity:g} rounds to all of a layer "
                f"under pattern '{self.pattern}' and scope '{self.scope}'; lower it."
            )

    def updates_at(self, timeline: Timeline, step: int) -> bool:
        return timeline.updates_at(step, endless=CRITERIA.parse(self.criterion).regrows)

    def value(self, timeline: Timeline, step: int) -> float | None:
        return timeline.value(step, self._initial or 0.0, self.sparsity or 0.0, origin=1)

    def apply(self, layers: Sequence[SparseLayer], value: float | None) -> None:
        if value is None or self.needs_data:
            return
        # One layer at a time saves memory, as an updated weight is a new tensor. Sharded layers
        # are ranked together, to share their rounds of communication.
        at_once = self.scope == "global" or any(layer.is_sharded for layer in layers)
        for pool in [layers] if at_once else ([layer] for layer in layers):
            matrices = (layer.updated_matrix().detach() for layer in pool)
            update_masks(list(zip(self._transforms_of(pool), matrices, strict=True)), value)

    def stands_at(self, layers: Sequence[SparseLayer], value: float | None) -> bool:
        prunings = self._transforms_of(layers)
        pruned = sum(pruning.count_pruned() for pruning in prunings)
        return value is None or pruned == count_to_prune(prunings, value)

    def shortfall(self, layers: Sequence[SparseLayer]) -> str | None:
        if self.stands_at(layers, self.sparsity or 0.0):
            return None
        prunings = self._transforms_of(layers)
        found = sum(p.count_pruned() for p in prunings) / sum(p.mask.numel() for p in prunings)
        side = "short of" if found < (self.sparsity or 0.0) else "above"
        return f"sparsity {found:.3g}, {side} {self.sparsity:g}"
