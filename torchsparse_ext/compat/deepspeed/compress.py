"""`deepspeed.compression.compress`: the calls before and after compression training."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...compressor.finishing import check_weights
from ...model import step_state
from ...model.rollback import rolled_back_on_error
from ...model.ties import find_ties
from ...shrinking.dependents import DependentFinder
from ...utils.errors import warn
from .._checks import require
from ._cleaning import Cleaner
from ._preparing import find_cuts, prepare
from ._selection import Selection, inner_model, select
from ._snip import Pruner
from ._step_tracker import StepTracker
from ._techniques import ACTIVATIONS, SPARSE, WEIGHTS, technique_transforms, transform_for
from .config import Config, get_compression_config, is_snip, read_layer_reduction
from .helper import recursive_getattr, register_on_step_begin

__all__ = ["init_compression", "redundancy_clean", "student_initialization"]

Model = TypeVar("Model", bound=nn.Module)


def init_compression(
    model: Model, deepspeed_config: Config, teacher_model: nn.Module | None = None, mpu: Any = None
) -> Model:
    """Convert the selected modules in place. `compression_scheduler` enables each technique."""
    config, root = get_compression_config(deepspeed_config), inner_model(model)
    selections, copies = select(root, config, mpu, warn_unmatched=True), []
    if config["layer_reduction"]["enabled"]:
        require(teacher_model is not None, "layer_reduction needs a teacher_model to copy from.")
        copies = _student_and_teacher_tensors(root, teacher_model, config["layer_reduction"])
    originals = [(own, own.detach().clone()) for own, _ in copies]
    try:
        with rolled_back_on_error(root):
            _copy(copies)
            prepare(model if isinstance(model, DistributedDataParallel) else root, selections, mpu)
            if is_snip(config):
                _start_snip(root, config[SPARSE])
            elif technique_transforms(root):
                StepTracker.start(root)
    except BaseException:
        _copy(originals)
        raise
    return model


def redundancy_clean(model: Model, deepspeed_config: Config, mpu: Any = None) -> Model:
    """Make the config's compression permanent, in place, even where it was never enabled."""
    config, root = get_compression_config(deepspeed_config), inner_model(model)
    finder = DependentFinder(root)
    selections = [s for s in select(root, config, mpu) if s.technique != ACTIVATIONS]
    check_weights([tie for tie in find_ties(root) if tie.is_training and not tie.obstacle])
    cuts = [cut for selection in selections for cut in _structured_masks(finder, selection)]

    cleaner = Cleaner(root)
    for selection in selections:  # in the order of TECHNIQUES, so quantization comes before masks
        for layer in (finder.modules[name] for name in selection.names):
            if selection.technique == WEIGHTS:
                cleaner.apply_quantization(layer)
            elif (masking := transform_for(layer, selection.technique)) is not None:
                cleaner.apply_pruning(layer, masking)
    for pruner in getattr(root, "pruners", ()) if is_snip(config) else ():
        if not pruner.is_finished:
            warn(
                f"snip_momentum has not reached its dense_ratio, after {pruner.global_step} of "
                f"{pruner.end} steps; each needs a forward pass and a scheduler.step()."
            )
        for layer in pruner.layers.values():
            cleaner.apply_pruning(layer, layer.pruning)
    cleaner.shrink(cuts)

    # Activation quantizers stay in a cleaned model, but they no longer need the step count.
    left = technique_transforms(root)
    has_pruners = any(pruner.layers for pruner in getattr(root, "pruners", ()))
    if StepTracker.of(root) and not has_pruners and all(t.technique == ACTIVATIONS for t in left):
        step_state.stop_counting(root)
        for transform in left:
            transform.made_by = None
    return model


def student_initialization(
    student_model: nn.Module, teacher_model: nn.Module, deepspeed_config: Config
) -> None:
    """Copy the teacher's modules that `layer_reduction` names into the student."""
    reduction = get_compression_config(deepspeed_config)["layer_reduction"]
    require(reduction["enabled"], "student_initialization needs layer_reduction to be enabled.")
    _copy(_student_and_teacher_tensors(inner_model(student_model), teacher_model, reduction))


def _start_snip(model: nn.Module, technique: Mapping[str, Any]) -> None:
    if technique["different_groups"]:
        warn("snip_momentum ignores different_groups; use excluded_modules to leave layers out.")
    vars(model)["pruners"] = [Pruner(model, technique["shared_parameters"])]
    StepTracker.start(model)
    step_state.on_stop(model, [register_on_step_begin(model)])


def _structured_masks(
    finder: DependentFinder, selection: Selection
) -> Iterator[tuple[nn.Module, Any]]:
    """Yield each layer's structured mask, after giving it this config's related modules."""
    names = [n for n in selection.names if transform_for(finder.modules[n], selection.technique)]
    for name, cut in zip(names, find_cuts(finder, selection, names), strict=True):
        if cut is not None:
            masking = transform_for(finder.modules[name], selection.technique)
            masking.dependents = cut.dependents
            yield finder.modules[name], masking


def _student_and_teacher_tensors(
    student: nn.Module, teacher: Any, reduction: Mapping[str, Any]
) -> list[tuple[Tensor, Tensor]]:
    prefix, chosen, others = read_layer_reduction(reduction)
    names = [(f"{prefix}.{place}", f"{prefix}.{index}") for place, index in enumerate(chosen)]
    names += [(name, name) for name in others]

    depth = len(list(_module(student, "student", prefix).children()))
    require(
        depth == len(chosen),
        f"layer_reduction: teacher_layer lists {len(chosen)} layers, and the student's {prefix} "
        f"has {depth}; build the student with that many.",
    )
    pairs: list[tuple[Tensor, Tensor]] = []
    for own_name, name in names:
        own = _module(student, "student", own_name)
        theirs = _module(inner_model(teacher), "teacher", name)
        for kind in ("parameters", "buffers"):
            tensors = [list(getattr(module, kind)()) for module in (own, theirs)]
            require(
                [t.shape for t in tensors[0]] == [t.shape for t in tensors[1]],
                f"layer_reduction: the {kind} of the student's {own_name} differ in number or "
                f"shape from the teacher's {name}; both must be uncompressed, with equal sizes.",
            )
            pairs += zip(*tensors, strict=True)
    return pairs


def _module(model: nn.Module, role: str, name: str) -> nn.Module:
    try:
        module = recursive_getattr(model, name)
    except AttributeError:
        module = None
    require(isinstance(module, nn.Module), f"layer_reduction: the {role} has no module {name}.")
    return module


@torch.no_grad()
def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for target, source in pairs:
        target.copy_(source)
