"""`deepspeed.compression.helper`: the steps of the whole job, a module at a time."""

import functools
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...model.modules import walk
from ...nn.convert import update_fused_paths
from ...nn.kind import kind_of, why_unsupported
from ...nn.resizing import PER_FEATURE
from ...pruning.patterns import Side
from ...utils.module_attributes import remove_attributes, shallow_copy
from .._shared import require
from ._cleaning import narrow_one, settle_mask, settle_rounding
from ._layers import prepared, wrap
from ._parallel import adopt_
from ._preparing import prepare
from ._selection import Selection, inner_model, is_module_compressible
from ._snip import Pruner
from ._switches import Clock
from .config import (
    ACTIVATIONS,
    BLOCK,
    HEADS,
    SPARSE,
    TECHNIQUES,
    WEIGHTS,
    completed,
    get_compression_config,
    is_snip,
)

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
    """Wraps one module in place, and prepares each enabled technique on it."""
    module = recursive_getattr(model, module_name)
    require(
        is_module_compressible(module, mpu),
        f"{module_name}: a {type(module).__name__} cannot be compressed.",
    )
    prepare(model, _selections([[module_name]], None, compression_technique or {}), mpu)
    adopt_([module], mpu)
    if kind_of(module) is not None and why_unsupported(module) is None:
        for layer in model.modules():  # with those tied to it
            if kind_of(layer) and layer._parameters.get("weight") is module.weight:
                wrap(layer)
        update_fused_paths(model)


def compression_preparation(
    model: Model, compression_technique_list: Iterable[Sequence[Any]], mpu: Any = None
) -> Model:
    """Each entry is `[lists of names, lists of related names, {technique: parameters}]`."""
    prepare(model, [s for entry in compression_technique_list for s in _selections(*entry)], mpu)
    Clock.start(model)
    return model


def fix_compression(
    model: nn.Module,
    module_name: str,
    compression_technique: Techniques,
    mask: Tensor | None = None,
    dim_reduction: bool = False,
) -> Tensor | None:
    """Makes a technique permanent in one module; given a `mask`, cuts it as a related module."""
    module = recursive_getattr(model, module_name)
    for technique, options in compression_technique.items():
        _check_known(technique)
        own_side: Side = "inputs" if technique == HEADS else "outputs"
        if mask is not None and technique not in (WEIGHTS, ACTIVATIONS, SPARSE):
            makes_units = technique == HEADS or isinstance(module, PER_FEATURE)
            side: Side = "outputs" if makes_units else "inputs"
            narrow_one(model, module_name, module, side, mask, heads=technique == HEADS)
            return mask
        require("enabled" in options, f"{technique}: enabled is missing.")
        transform = prepared(module, technique)
        if transform is None or technique == ACTIVATIONS or not options["enabled"]:
            continue
        if technique == WEIGHTS:
            settle_rounding(model, module)
            return None
        settle_mask(model, module, transform)
        if technique == SPARSE:
            return None
        own = transform.upstream_mask()
        if dim_reduction:
            narrow_one(model, module_name, module, own_side, own, heads=technique == HEADS)
        return own
    return None


def convert_conv1d_to_linear(model: Model, convert_type: type[nn.Module]) -> Model:
    """Replaces each of GPT-2's transposed layers by an `nn.Linear`. Call it before the rest."""
    root, linears = inner_model(model), {}
    for name, module in list(walk(root)):
        if name and isinstance(module, convert_type):
            if module not in linears:
                linears[module] = _as_linear(module)
            recursive_setattr(root, name, linears[module])
    return model


def generate_pruners(config: Any, model: nn.Module) -> list[Pruner]:
    """`config` is a DeepSpeed config, or has the fields of a `WeightPruningConfig`."""
    fields = getattr(config, "weight_compression", config)
    fields = fields if isinstance(fields, Mapping) else getattr(fields, "__dict__", {})
    if "target_sparsity" in fields:
        shared = {
            ours: fields[key]
            for key, ours in _PRUNING_CONFIG.items()
            if fields.get(key) is not None
        }
        shared = {"schedule_offset": 0, **shared, "dense_ratio": 1 - fields["target_sparsity"]}
        shared |= {"enabled": True, "method": "snip_momentum"}
        config = {BLOCK: {SPARSE: {"shared_parameters": shared}}}
    parsed = get_compression_config(config)
    require(is_snip(parsed), "generate_pruners needs sparse_pruning with method snip_momentum.")
    pruner = Pruner(model, parsed[SPARSE]["shared_parameters"])
    Clock.start(model)
    return [pruner]


def register_on_step_begin(model: nn.Module) -> RemovableHandle:
    return model.register_forward_pre_hook(_begin_step)


def rewrite_optimizer_step(opt: Any) -> Any:
    """Makes `opt.step` tell each of `opt.pruners`, if it has any."""
    if "orig_step" not in vars(opt):
        # `wraps` keeps the mark by which a learning-rate scheduler knows that it is still called.
        step = functools.wraps(opt.step)(lambda self, closure=None: _step(self, closure))
        opt.orig_step, opt.step = opt.step, types.MethodType(step, opt)
    return opt


def _step(opt: Any, closure: Any = None) -> Any:
    # A gradient scaler always steps a fused optimizer, and tells it this way to do nothing.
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
    for technique in techniques:
        _check_known(technique)
    techniques = {name: completed(name, options) for name, options in techniques.items()}
    return [
        Selection(
            technique, dict(options), list(names), list(related_lists[i]) if related_lists else []
        )
        for technique, options in techniques.items()
        if options["enabled"]
        for i, names in enumerate(name_lists)
    ]


def _as_linear(module: Any) -> nn.Linear:
    linear: Any = shallow_copy(module)
    remove_attributes(linear, "nf", "nx")
    linear.__class__ = nn.Linear
    linear.in_features, linear.out_features = module.weight.shape
    linear.weight = nn.Parameter(module.weight.detach().T.contiguous(), module.weight.requires_grad)
    linear._parameters.setdefault("bias", None)
    return linear
