"""Builds a training layer's transforms from their entries in a manifest."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..nn.kind import kind_of
from ..nn.resizing import size_of
from ..pruning import CRITERIA, STRUCTURED, Member, Pruning, StructuredPruning, parse_pattern
from ..quantization import GRIDS, ActivationQuantizer, WeightQuantizer
from ..quantization.activations import activation_grid
from ..transform import Transform
from ..utils.errors import check_count


def build_transform(
    slot: str, settings: Any, matrix: Tensor, modules: Mapping[str, nn.Module]
) -> Transform:
    """Return a new transform for `slot` of a layer with this weight. Its state is yet to load."""
    if made_by := getattr(settings, "made_by", None):
        raise ValueError(f"it was compressed by {made_by}; call that on this model first")
    if slot == "activation_quantizer":
        grid = activation_grid(settings.grid, settings.bits, settings.symmetric, settings.static)
        return ActivationQuantizer(matrix.device, grid, settings.bits, settings.static)
    if slot == "quantization":
        grid = GRIDS.parse(
            settings.grid, group_size=settings.group_size, symmetric=settings.symmetric
        )
        grid.check("its settings", settings.bits)
        rounding = "stochastic" if settings.stochastic else settings.rounding
        return WeightQuantizer(matrix, grid, settings.bits, rounding, settings.blends)
    criterion = CRITERIA.parse(settings.criterion)
    if slot == "pruning":
        pruning = Pruning(matrix, criterion, parse_pattern(settings.pattern), settings.scope)
    else:
        cls, units = STRUCTURED.get(settings.pattern), settings.units or 0
        if cls is None or cls().slot != slot:
            raise ValueError(f"its {slot} cannot have the pattern {settings.pattern!r}")
        check_count("its number of units", units)
        members = [_dependent(entry, units, modules) for entry in settings.dependents]
        pruning = StructuredPruning(matrix, criterion, cls(), settings.scope, units, members)
    pruning.pool = settings.pool
    return pruning


def _dependent(entry: Any, units: int, modules: Mapping[str, nn.Module]) -> Member:
    """Return a module that shrinks along with a pruned layer."""
    module = modules.get(entry.name)
    size = None if module is None else size_of(module, entry.side)
    if module is None or size is None or size % (units * entry.parts):
        raise ValueError(f"the model has no {entry.name} that could shrink with it")
    if entry.side == "inputs" and kind_of(module) is None:
        raise ValueError(f"{entry.name} is not a layer that could take its output")
    return Member(module, entry.side, entry.parts)
