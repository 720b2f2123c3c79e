"""Builds a training layer's transforms from their entries in a manifest."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor, nn

from ..nn.kind import kind_of
from ..nn.resizing import size_of
from ..pruning import CRITERIA, STRUCTURED, Member, Pruning, StructuredPruning, parse_pattern
from ..quantization import GRIDS, ActivationQuantizer, WeightQuantizer
from ..quantization.activations import activation_grid
from ..utils.errors import check_count

if TYPE_CHECKING:
    from .manifest import ActivationSettings, PruningSettings, QuantizationSettings


def build_pruning(
    slot: str, settings: "PruningSettings", matrix: Tensor, modules: Mapping[str, nn.Module]
) -> Pruning:
    criterion = CRITERIA.parse(settings.criterion)
    if slot == "pruning":
        pruning = Pruning(matrix, criterion, parse_pattern(settings.pattern), settings.scope)
    else:
        cls, units = STRUCTURED.get(settings.pattern), settings.units or 0
        if cls is None or cls().slot != slot:
            raise ValueError(f"its {slot} cannot have the pattern {settings.pattern!r}")
        check_count("its number of units", units)
        members = []
        for entry in settings.dependents:
            module = modules.get(entry.name)
            size = None if module is None else size_of(module, entry.side)
            if module is None or size is None or size % (units * entry.parts):
                raise ValueError(f"the model has no {entry.name} that could shrink with it")
            if entry.side == "inputs" and kind_of(module) is None:
                raise ValueError(f"{entry.name} is no layer that could read it")
            members.append(Member(module, entry.side, entry.parts))
        pruning = StructuredPruning(matrix, criterion, cls(), settings.scope, units, members)
    pruning.pool = settings.pool
    return pruning


def build_weight_quantizer(settings: "QuantizationSettings", matrix: Tensor) -> WeightQuantizer:
    s = settings
    grid = GRIDS.parse(s.grid, group_size=s.group_size, symmetric=s.symmetric)
    grid.check("its settings", s.bits)
    return WeightQuantizer(
        matrix, grid, s.bits, "stochastic" if s.stochastic else s.rounding, s.blends
    )


def build_activation_quantizer(
    settings: "ActivationSettings", matrix: Tensor
) -> ActivationQuantizer:
    grid = activation_grid(settings.grid, settings.bits, settings.symmetric, settings.static)
    return ActivationQuantizer(matrix.device, grid, settings.bits, settings.static)
