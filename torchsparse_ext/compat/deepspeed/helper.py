"""`deepspeed.compression.helper`: the lower-level calls, most of them for a single module."""

import functools
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...model.modules import walk
from ...nn.convert import update_fused_paths
from ...nn.kind import kind_of, why_not_basic
from ...nn.resizing import PER_FEATURE
from ...pruning.patterns import Side
from ...utils.module_attributes import remove_attributes, shallow_copy
from .._checks import require
from ._cleaning import Cleaner
from ._layers import convert_layer_
from ._parallel import convert_parallel_layers_
from ._preparing import prepare
from ._selection import Selection, inner_model, is_module_compressible
from ._snip import Pruner
from ._step_tracker import StepTracker
from ._techniques import ACTIVATIONS, HEADS, SPARSE, TECHNIQUES, WEIGHTS, transform_for
from .config import BLOCK, complete_options, get_compression_config, is_snip

__all__ = [
    "compression_preparation",
    "convert_conv1d_to_linear",
    "fix_compression",
    "generate_pruners",
    "is_module_compressible",
    "module_replacement",
    "recursive_getattr",
    "recursive_setattr",
    "register_on_step_begin",
    "rewrite_optimizer_step",
]

Model = TypeVar("Model", bound=nn.Module)
Techniques = Mapping[str, Mapping[str, Any]]

# neural-compressor's names for the shared parameters of snip_momentum.
_PRUNING_CONFIG = {
    "pattern": "block_pattern",
    "pruning_frequency": "schedule_offset_stride",
    "start_step": "schedule_offset",
    "end_step": "schedule_offset_end",
    "excluded_op_names": "excluded_modules",
}


def recursive_getattr(model: Any, module_name: str) -> Any:
    return functools.reduce(getattr, module_name.split("."), model) if module_name else model


def recursive_setattr(model: Any, module_name: str, module: Any) -> None:
    parent, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, parent), name, module)


def module_replacement(
    model: nn.Module,
    module_name: str,
    compression_technique: Techniques | None = None,
    mpu: Any = None,
) -> None:
    """Convert one module in place, and prepare each enabled technique on it."""
    module = recursive_getattr(model, module_name)
    require(
        is_module_compressible(module, mpu),
        f"{module_name}: a {type(module).__name__} cannot be compressed.",
    )
    prepare(model, _selections([[module_name]], None, compression_technique or {}), mpu)
    convert_parallel_layers_([module], mpu)
    if kind_of(module) is not None and why_not_basic(module) is None:
        for layer in model.modules():  # the module, and the layers tied to it
            if kind_of(layer) and layer._parameters.get("weight") is module.weight:
                convert_layer_(layer)
        update_fused_paths(model)


def compression_preparation(
    model: Model, compression_technique_list: Iterable[Sequence[Any]], mpu: Any = None
) -> Model:
    """Prepare each entry: `[lists of names, lists of related names, {technique: options}]`."""
    prepare(model, [s for entry in compression_technique_list for s in _selections(*entry)], mpu)
    StepTracker.start(model)
    return model


def fix_compression(
    model: nn.Module,
    module_name: str,
    compression_technique: Techniques,
    mask: Tensor | None = None,
    dim_reduction: bool = False,
) -> Tensor | None:
    """Make the first enabled technique permanent in one module, and return any structured mask.

    Given another module's `mask`, shrink this one as its related module instead.
    """
    module, cleaner = recursive_getattr(model, module_name), Cleaner(model)
    for technique, options in compression_technique.items():
        _check_known(technique)
        is_heads = technique == HEADS
        if mask is not None and TECHNIQUES[technique].pattern:
            side: Side = "outputs" if is_heads or isinstance(module, PER_FEATURE) else "inputs"
            cleaner.shrink_one(module_name, module, side, mask, is_heads)
            return mask
        require("enabled" in options, f"{technique}: enabled is missing.")
        transform = transform_for(module, technique)
        if transform is None or technique == ACTIVATIONS or not options["enabled"]:
            continue
        if technique == WEIGHTS:
            cleaner.apply_quantization(module)
            return None
        cleaner.apply_pruning(module, transform)
        if technique == SPARSE:
            return None
        own = transform.deepspeed_mask()
        if dim_reduction:
            cleaner.shrink_one(module_name, module, transform.side, own, is_heads)
        return own
    return None


def convert_conv1d_to_linear(model: Model, convert_type: type[nn.Module]) -> Model:
    """Replace each GPT-2 `Conv1D` with an `nn.Linear`. Call this before `init_compression`."""
    root, linears = inner_model(model), {}
    for name, module in list(walk(root)):
        if name and isinstance(module, convert_type):
            if module not in linears:
                linears[module] = _as_linear(module)
            recursive_setattr(root, name, linears[module])
    return model


def generate_pruners(config: Any, model: nn.Module) -> list[Pruner]:
    """Start snip_momentum from a DeepSpeed config or neural-compressor's `WeightPruningConfig`."""
    fields = getattr(config, "weight_compression", config)
    fields = fields if isinstance(fields, Mapping) else getattr(fields, "__dict__", {})
    if "target_sparsity" in fields:
        shared = {ours: fields.get(key) for key, ours in _PRUNING_CONFIG.items()}
        shared = {"schedule_offset": 0} | {k: v for k, v in shared.items() if v is not None}
        shared["dense_ratio"] = 1 - fields["target_sparsity"]
        shared |= {"enabled": True, "method": "snip_momentum"}
        config = {BLOCK: {SPARSE: {"shared_parameters": shared}}}
    parsed = get_compression_config(config)
    require(is_snip(parsed), "generate_pruners needs sparse_pruning with method snip_momentum.")
    pruner = Pruner(model, parsed[SPARSE]["shared_parameters"])
    StepTracker.start(model)
    return [pruner]


def register_on_step_begin(model: nn.Module) -> RemovableHandle:
    """Call `on_step_begin` of each of `model.pruners` before every forward pass."""
    return model.register_forward_pre_hook(_begin_step)


def rewrite_optimizer_step(opt: Any) -> Any:
    """Make `opt.step` call each of `opt.pruners` before and after the update."""
    if "orig_step" not in vars(opt):
        # `wraps` copies the marker that a learning-rate scheduler puts on `step` and checks for.
        step = functools.wraps(opt.step)(lambda self, closure=None: _step(self, closure))
        opt.orig_step, opt.step = opt.step, types.MethodType(step, opt)
    return opt


def _step(opt: Any, closure: Any = None) -> Any:
    # GradScaler always steps a fused optimizer, and sets `found_inf` to make it skip the update.
    pruners = () if getattr(opt, "found_inf", False) else getattr(opt, "pruners", ())
    for pruner in pruners:
        pruner.on_before_optimizer_step()
    result = opt.orig_step() if closure is None else opt.orig_step(closure)
    for pruner in pruners:
        pruner.on_after_optimizer_step()
    return result


def _begin_step(model: nn.Module, args: Any) -> None:
    for pruner in getattr(model, "pruners", ()):
        pruner.on_step_begin(0)


def _check_known(technique: str) -> None:
    if technique not in TECHNIQUES:
        raise NotImplementedError(
            f"There is no technique {technique!r}; choose from {', '.join(TECHNIQUES)}."
        )


def _selections(name_lists: Any, related_lists: Any, techniques: Techniques) -> list[Selection]:
    selections = []
    for technique, given in techniques.items():
        _check_known(technique)
        options = complete_options(technique, given)
        for index, names in enumerate(name_lists if options["enabled"] else ()):
            related = list(related_lists[index]) if related_lists else []
            selections.append(Selection(technique, options, list(names), related))
    return selections


def _as_linear(module: Any) -> nn.Linear:
    linear: Any = shallow_copy(module)
    remove_attributes(linear, "nf", "nx")
    linear.__class__ = nn.Linear
    linear.in_features, linear.out_features = module.weight.shape
    linear.weight = nn.Parameter(module.weight.detach().T.contiguous(), module.weight.requires_grad)
    linear._parameters.setdefault("bias", None)
    return linear
