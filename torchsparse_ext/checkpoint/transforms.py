"""A training layer's transforms as a manifest has them, in both directions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..nn.kind import kind_of
from ..nn.resizing import size_of
from ..pruning import CRITERIA, STRUCTURED, Member, Pruning, StructuredPruning, parse_pattern
from ..quantization import ActivationQuantizer, DefaultGrid, WeightQuantizer
from ..quantization.activations import check_activation_grid
from ..transform import Transform
from ..utils.errors import check_count

if TYPE_CHECKING:
    from .manifest import ActivationSettings, PruningSettings, QuantizationSettings


def describe(transform: Transform, names: Mapping[nn.Module, str]) -> dict[str, Any]:
    settings = transform.settings()
    if transform.made_by is not None:
        return {"made_by": transform.made_by}
    if isinstance(transform, Pruning):
        settings["pool"] = transform.pool
    if isinstance(transform, StructuredPruning):
        if any(module not in names for module, _, _ in transform.dependents):
            raise ValueError("a layer that shrinks with it is outside this module; save the model")
        settings["dependents"] = [
            {"name": names[module], "side": side, "parts": parts}
            for module, side, parts in transform.dependents
        ]
    return settings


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


def build_quantization(settings: "QuantizationSettings", matrix: Tensor) -> WeightQuantizer:
    grid = DefaultGrid(settings.group_size, settings.symmetric)
    grid.check("its settings", settings.bits)
    options = {"stochastic": settings.stochastic, "blends": settings.blends}
    return WeightQuantizer(matrix, grid, settings.bits, **options)


def build_quantizer(settings: "ActivationSettings", matrix: Tensor) -> ActivationQuantizer:
    s = settings
    check_activation_grid(s.bits, s.symmetric, s.grid)
    return ActivationQuantizer(matrix.device, s.bits, s.symmetric, s.static, s.grid)
