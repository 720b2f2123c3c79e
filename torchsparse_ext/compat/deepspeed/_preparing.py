"""Adds each technique's transform, disabled at first, to the layers that a config selects."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ...model.modules import walk
from ...model.rollback import rolled_back_on_error
from ...model.ties import Tie, find_ties
from ...nn.convert import add_transform, update_fused_paths
from ...nn.kind import kind_of
from ...nn.kinds.conv import CONV2D
from ...nn.kinds.embedding import EMBEDDING
from ...pruning import Magnitude, StructuredPattern
from ...pruning.patterns import STRUCTURED, Unstructured
from ...quantization.grids import DeepSpeedActivationGrid
from ...shrinking.dependents import DependentFinder, UnitGroup
from ...utils.errors import and_more, located, warn
from .._base_classes import KeylessTransform
from .._checks import checked_matrix, require, warn_if_ddp_misses_parameters
from ._layers import convert_layer_
from ._masks import Masking, StructuredMasking, TopK
from ._moq import check_bit_widths, check_groups
from ._parallel import convert_parallel_layers_
from ._quantizers import (
    DeepSpeedActivationQuantizer,
    DeepSpeedWeightQuantizer,
    QuantAct,
    WeightGrid,
)
from ._selection import Selection
from ._techniques import ACTIVATIONS, HEADS, TECHNIQUES, WEIGHTS, TechniqueTransform, transform_for


def prepare(model: nn.Module, selections: Sequence[Selection], mpu: Any = None) -> None:
    """Add the selected transforms, or raise and leave the model unchanged.

    A module that a technique does not apply to is skipped with a warning.
    """
    with rolled_back_on_error(model), warn_if_ddp_misses_parameters(model):
        named = {name for s in selections for names in (s.names, *s.related) for name in names}
        convert_parallel_layers_((module for name, module in walk(model) if name in named), mpu)
        ties = {name: tie for tie in find_ties(model, basic_only=True) for name in tie.members}
        finder, made = DependentFinder(model), set()
        for selection in selections:
            technique, options = selection.technique, selection.options
            names = _supported(selection, finder.modules, ties)
            for name, cut in zip(names, find_cuts(finder, selection, names), strict=True):
                layer, tie = finder.modules[name], ties[name]
                if (earlier := transform_for(layer, technique)) in made:
                    require(
                        earlier.options == options,
                        f"{name}: tied to {tie.name}, but {technique} treats them differently; "
                        "put both in one group.",
                    )
                    continue
                old = getattr(layer, TECHNIQUES[technique].slot, None)
                require(
                    old is None or (isinstance(old, KeylessTransform) and not old.made_by),
                    f"{name}: it is already prepared for {technique}; call init_compression once, "
                    "or redundancy_clean first.",
                )
                made.add(_install(name, layer, tie, technique, options, cut))
        update_fused_paths(model)


def find_cuts(
    finder: DependentFinder, selection: Selection, names: list[str]
) -> list[UnitGroup | None]:
    """Return the units and related modules of each of `names`, or None if it is unstructured.

    The matches of each related pattern are divided equally among `names`, in order.
    """
    if not TECHNIQUES[selection.technique].pattern:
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
    count = {"count": options["num_heads"]} if technique == HEADS else {}
    return STRUCTURED[TECHNIQUES[technique].pattern](**count)


def _supported(selection: Selection, modules: dict[str, Any], ties: dict[str, Tie]) -> list[str]:
    """Return the selected names that the technique applies to, and warn about the rest."""
    skipped = {}
    for name in selection.names:
        if kind_of(module := modules[name]) not in TECHNIQUES[selection.technique].kinds:
            skipped[name] = f"it does not apply to a {type(module).__name__}"
        elif obstacle := ties[name].obstacle:
            skipped[name] = obstacle
    for name, reason in list(skipped.items())[:1]:
        warn(f"{selection.technique} skips {name}{and_more(skipped)}: {reason}.")
    return [name for name in selection.names if name not in skipped]


def _install(
    name: str,
    layer: nn.Module,
    tie: Tie,
    technique: str,
    options: dict[str, Any],
    cut: UnitGroup | None,
) -> TechniqueTransform:
    with located(name):
        matrix = checked_matrix(layer)
    transform: TechniqueTransform
    if technique == WEIGHTS:
        transform = _weight_quantizer(name, layer, matrix, options)
    elif technique == ACTIVATIONS:
        transform = _activation_quantizer(name, matrix, options)
    else:
        method = options["method"]
        require(method in ("l1", "topk"), f"{name}: {technique} has no method {method!r} here.")
        criterion = TopK() if method == "topk" else Magnitude()
        if cut is None:
            transform = Masking(matrix, criterion, Unstructured(), "layer")
        else:
            pattern = _pattern(technique, options)
            transform = StructuredMasking(matrix, criterion, pattern, "layer", *cut)
    transform.prepare_(technique, options)
    readers = [module for module, side, _ in cut.dependents if side == "inputs"] if cut else []
    for module in (*tie.layers, *readers):
        convert_layer_(module)
    layers = [layer] if technique == ACTIVATIONS else tie.layers
    add_transform(layers, TECHNIQUES[technique].slot, transform)
    if isinstance(transform, Masking):
        transform.attach_to_(layers[0])
    return transform


def _weight_quantizer(
    name: str, layer: nn.Module, matrix: Tensor, options: dict[str, Any]
) -> TechniqueTransform:
    bits, in_forward = options["target_bits"], options["quantize_weight_in_forward"]
    start_bits = bits if in_forward else options["start_bits"]
    symmetric, rounding = options["quantization_type"] == "symmetric", options["rounding"]
    check_bit_widths(name, start_bits, bits, symmetric, rounding == "nearest")
    require(
        bits >= 4 or not in_forward or kind_of(layer) != CONV2D,
        f"{name}: DeepSpeed quantizes a convolution to 4 bits or more; for fewer, use Quantize.",
    )
    groups = None if in_forward and kind_of(layer) == EMBEDDING else options["quantize_groups"]
    check_groups(name, matrix, groups or 1)
    grid = WeightGrid(symmetric=symmetric, groups=groups)
    grid.check(name, start_bits)
    blends = bool(options.get("fp16_mixed_quantize")) and not in_forward
    quantizer = DeepSpeedWeightQuantizer(matrix, grid, bits, rounding, blends)
    quantizer.set_(bits)
    return quantizer


def _activation_quantizer(name: str, matrix: Tensor, options: dict[str, Any]) -> TechniqueTransform:
    bits, mode = options["bits"], options["quantization_type"]
    require(
        bits in (4, 8), f"{name}: DeepSpeed quantizes activations to 4 or 8 bits, found {bits}."
    )
    if options["range_calibration"] != "static":
        grid = DeepSpeedActivationGrid(symmetric=mode == "symmetric")
        return DeepSpeedActivationQuantizer(matrix.device, grid, bits, static=False)
    quantizer = QuantAct(quant_mode=mode).to(matrix.device)
    quantizer.target_bits = int(quantizer.bits.fill_(bits))
    return quantizer
