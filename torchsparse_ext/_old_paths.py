"""Where the classes and functions that released pickles name are now.

A pickle holds a module's path and a name, so a move or a rename needs a row here. The old module
must be gone, or be imported together with the package.
"""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

_DS = ".compat.deepspeed"

# From old to new: a whole "module", or one "module:name", which takes precedence.
MOVED = {
    ".compat._shared": ".compat._checks",
    ".compat._shared:Refreshing": ".compat._base_classes:RerankingLayer",
    ".compat._shared:Unsaved": ".compat._base_classes:KeylessTransform",
    f"{_DS}._switches:Clock": f"{_DS}._step_tracker:StepTracker",
    f"{_DS}._switches:_MoQ": f"{_DS}._step_tracker:_MoQSchedule",
    f"{_DS}._transforms": f"{_DS}._masks",
    f"{_DS}._transforms:InputRounding": f"{_DS}._quantizers:DeepSpeedActivationQuantizer",
    f"{_DS}._transforms:QuantAct": f"{_DS}._quantizers:QuantAct",
    f"{_DS}._transforms:Settled": f"{_DS}._quantizers:CleanedQuantizer",
    f"{_DS}._transforms:Switched": f"{_DS}._techniques:TechniqueTransform",
    f"{_DS}._transforms:UnitMasking": f"{_DS}._masks:StructuredMasking",
    f"{_DS}._transforms:WeightRounding": f"{_DS}._quantizers:DeepSpeedWeightQuantizer",
    f"{_DS}._transforms:_SettledGrid": f"{_DS}._quantizers:_CleanedGrid",
    ".compressor.deferral:Deferral": ".compressor.meta_device:MetaDeviceStart",
    ".compressor.watching:FirstStepWatch": ".compressor.warnings:FirstStepChecks",
    ".compressor.watching:GradientWatch": ".compressor.gradient_hooks:GradientHooks",
    ".formats.matrix:Rounding": ".formats.matrix:GridParams",
    ".integrations._following:Following": ".integrations._training_run:TrainingRun",
    ".nn.attention": ".nn.kinds.attention",
    ".nn.conv": ".nn.kinds.conv",
    ".nn.embedding": ".nn.kinds.embedding",
    ".nn.linear": ".nn.kinds.linear",
    ".nn.linear:_new_joint": ".nn.kind:new_mixed_layer",
    ".nn.packing:RowFactors": "torch.nn:Module",
    ".plan": ".compressor.plan",
    ".pretrained": ".model.save_guard",
    ".progress:_note_counts": ".model.step_state:restore_counters",
    ".progress:_rerank_pools": ".model.load_hooks:after_load",
    ".progress:_restore_counts": ".model.step_state:restore_counters",
    ".progress:check_checkpoint": ".model.load_hooks:check_checkpoint",
    ".pruning.structured": ".pruning",
    ".pruning.structured:Structure": ".pruning:StructuredPruning",
    ".quantization.deepspeed_grid:DeepSpeedGrid": f"{_DS}._quantizers:WeightGrid",
    ".quantization.width:Quantization": ".quantization:WeightQuantizer",
    ".schedule": ".rules.schedule",
    ".survey": ".model.ties",
}

# From old to new, for the attributes of compressors and callbacks.
RENAMED = {
    "_deferral": "_meta_start",
    "_first_step_watch": "_first_step_checks",
    "_followed": "_optimizer",
    "_following": "_run",
    "_gradient_watch": "_gradient_hooks",
}


def set_renamed_state(self: object, state: dict[str, Any]) -> None:
    """Unpickle an object whose attributes may have old names. Assign this to `__setstate__`."""
    vars(self).update({RENAMED.get(name, name): value for name, value in state.items()})


def install() -> None:
    """Make each old module importable. The new one is imported only when a name is looked up."""
    for old in {key.partition(":")[0] for key in MOVED}:
        module = sys.modules.setdefault(f"{__package__}{old}", ModuleType(f"{__package__}{old}"))
        vars(module)["__getattr__"] = partial(_look_up, old)


def _look_up(old: str, name: str) -> Any:
    if name.startswith("__") or not (new := MOVED.get(f"{old}:{name}", MOVED.get(old))):
        raise AttributeError(name)
    module, _, new_name = new.partition(":")
    return getattr(importlib.import_module(module, __package__), new_name or name)
