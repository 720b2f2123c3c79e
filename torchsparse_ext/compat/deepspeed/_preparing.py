"""Puts a technique's transform on the modules that a group selects, switched off."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ...model.modules import walk
from ...model.rollback import rolled_back_on_error
from ...model.ties import Tie, find_ties
from ...nn.convert import add_transform, update_fused_paths
from ...nn.kind import kind_of
from ...nn.kinds.conv import CONV2D
from ...nn.kinds.embedding import EMBEDDING
from ...nn.kinds.linear import LINEAR
from ...pruning import Channels, Heads, Rows, StructuredPattern, parse_pattern
from ...quantization.grids import DeepSpeedActivationGrid
from ...shrinking.dependents import Cut, CutFinder
from ...utils.errors import and_more, located, warn
from .._shared import Unsaved, adding_scores, checked_matrix, require
from ._grid import WeightGrid
from ._layers import prepared, wrap
from ._moq import check_groups, check_widths
from ._parallel import adopt_
from ._selection import Selection
from ._transforms import (
    SLOTS,
    InputRounding,
    Masking,
    QuantAct,
    Switched,
    UnitMasking,
    WeightRounding,
    criterion_for,
)
from .config import ACTIVATIONS, CHANNELS, HEADS, ROWS, SPARSE, WEIGHTS

_KINDS = {
    WEIGHTS: (LINEAR, CONV2D, EMBEDDING),
    ACTIVATIONS: (LINEAR, CONV2D),
    SPARSE: (LINEAR, CONV2D),
    ROWS: (LINEAR,),
    HEADS: (LINEAR,),
    CHANNELS: (CONV2D,),
}


def prepare(model: nn.Module, selections: Sequence[Selection], mpu: Any = None) -> None:
    """All or nothing. A module that a technique does not apply to is left out, with a warning."""
    with rolled_back_on_error(model), adding_scores(model):
        named = {name for s in selections for names in (s.names, *s.related) for name in names}
        adopt_((module for name, module in walk(model) if name in named), mpu)
        ties = {name: tie for tie in find_ties(model) for name in tie.members}
        finder, made = CutFinder(model), set()
        for selection in selections:
            technique, options = selection.technique, selection.options
            names = _supported(selection, finder.modules, ties)
            for name, cut in zip(names, find_cuts(finder, selection, names), strict=True):
                layer, tie = finder.modules[name], ties[name]
                if (earlier := prepared(layer, technique)) in made:
                    require(
                        earlier.options == options,
                        f"{name}: tied to {tie.name}, but {technique} treats them differently; "
                        "put both in one group.",
                    )
                    continue
                existing = getattr(layer, SLOTS[technique], None)
                require(
                    existing is None or (isinstance(existing, Unsaved) and not existing.made_by),
                    f"{name}: it is already prepared for {technique}; call init_compression once, "
                    "or redundancy_clean first.",
                )
                made.add(_install(name, layer, tie, technique, options, cut))
        update_fused_paths(model)


def find_cuts(finder: CutFinder, selection: Selection, names: list[str]) -> list[Cut | None]:
    """For each of `names`, its units and related modules: the j-th of each list for the j-th."""
    if selection.technique not in (ROWS, HEADS, CHANNELS):
        return [None] * len(names)
    pattern, cuts = _pattern(selection.technique, selection.options), []
    for found in selection.related if names else ():
        require(
            found and len(found) % len(names) == 0,
            f"{selection.technique}: a pattern of related_modules matches {len(found)} modules for "
            f"{len(names)} such as {names[0]}; it must match as many for each.",
        )
    for place, name in enumerate(names):
        shares = [(found, len(found) // len(names)) for found in selection.related]
        related = [n for found, each in shares for n in found[place * each : (place + 1) * each]]
        modules = [finder.modules[other] for other in dict.fromkeys(related)]
        cuts.append(finder.find(pattern, name, finder.modules[name], modules))
    return list(cuts)


def _pattern(technique: str, options: dict[str, Any]) -> StructuredPattern:
    if technique == HEADS:
        return Heads(count=options["num_heads"])
    return Rows() if technique == ROWS else Channels()


def _supported(
    selection: Selection, modules: dict[str, nn.Module], ties: dict[str, Tie]
) -> list[str]:
    names, skipped = [], {}
    for name in selection.names:
        module = modules[name]
        if kind_of(module) not in _KINDS[selection.technique]:
            skipped[name] = f"it does not apply to a {type(module).__name__}"
        elif obstacle := ties[name].obstacle:
            skipped[name] = obstacle
        else:
            names.append(name)
    for name, reason in list(skipped.items())[:1]:
        more = and_more(skipped)
        warn(f"{selection.technique} skips {name}{more}: {reason}.")
    return names


def _install(
    name: str, layer: nn.Module, tie: Tie, technique: str, options: dict[str, Any], cut: Cut | None
) -> Switched:
    with located(name):
        matrix = checked_matrix(layer)
    transform: Switched
    if technique == WEIGHTS:
        transform = _weight_rounding(name, layer, matrix, options)
    elif technique == ACTIVATIONS:
        transform = _input_rounding(name, matrix, options)
    else:
        method = options["method"]
        require(method in ("l1", "topk"), f"{name}: {technique} has no method {method!r} here.")
        if cut is None:
            transform = Masking(
                matrix, criterion_for(method), parse_pattern("unstructured"), "layer"
            )
        else:
            transform = UnitMasking(
                matrix, criterion_for(method), _pattern(technique, options), "layer", *cut
            )
    transform.prepare_(technique, options)
    for member in tie.layers:
        wrap(member)
    for module, side, _ in cut.dependents if cut else ():
        if side == "inputs":
            wrap(module)
    layers = [layer] if technique == ACTIVATIONS else tie.layers
    add_transform(layers, SLOTS[technique], transform)
    if isinstance(transform, Masking):
        transform.join_(layers[0])
    return transform


def _weight_rounding(
    name: str, layer: nn.Module, matrix: Any, options: dict[str, Any]
) -> WeightRounding:
    bits, in_forward = options["target_bits"], options["quantize_weight_in_forward"]
    symmetric = options["quantization_type"] == "symmetric"
    stochastic = options.get("rounding") == "stochastic"
    check_widths(
        name, bits if in_forward else options["start_bits"], bits, symmetric, not stochastic
    )
    require(
        bits >= 4 or not in_forward or kind_of(layer) != CONV2D,
        f"{name}: DeepSpeed quantizes a convolution to 4 bits or more; for fewer, use Quantize.",
    )
    groups = None if in_forward and kind_of(layer) == EMBEDDING else options["quantize_groups"]
    check_groups(name, matrix, groups or 1)
    grid = WeightGrid(symmetric=symmetric, groups=groups)
    grid.check(name, bits if in_forward else options["start_bits"])
    blends = bool(options.get("fp16_mixed_quantize")) and not in_forward
    rounding = WeightRounding(matrix, grid, bits, "stochastic" if stochastic else "nearest", blends)
    rounding.set_(bits)
    return rounding


def _input_rounding(name: str, matrix: Any, options: dict[str, Any]) -> InputRounding:
    bits, mode = options["bits"], options["quantization_type"]
    require(
        bits in (4, 8), f"{name}: DeepSpeed quantizes activations to 4 or 8 bits, found {bits}."
    )
    if options["range_calibration"] != "static":
        grid = DeepSpeedActivationGrid(symmetric=mode == "symmetric")
        return InputRounding(matrix.device, grid, bits, static=False)
    quantizer = QuantAct(quant_mode=mode).to(matrix.device)
    quantizer.target_bits = int(quantizer.bits.fill_(bits))
    return quantizer
