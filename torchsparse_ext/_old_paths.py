"""Where the classes and functions that released pickles name are now.

A pickle holds `module.name`, so a move or a rename needs a row here. The old module must be gone,
or be imported together with the package.
"""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

_QUANTIZERS, _TRACKER = ".compat.deepspeed._quantizers", ".compat.deepspeed._step_tracker"

# old module: (the module that has its names now, {old name: "module:name", for the exceptions})
MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "compat._shared": (
        ".compat._checks",
        {
            "Unsaved": ".compat._base_classes:KeylessTransform",
            "Refreshing": ".compat._base_classes:RerankingLayer",
        },
    ),
    "compat.deepspeed._switches": (
        "",
        {"Clock": f"{_TRACKER}:StepTracker", "_MoQ": f"{_TRACKER}:_MoQSchedule"},
    ),
    "compat.deepspeed._transforms": (
        ".compat.deepspeed._masks",
        {
            "Switched": ".compat.deepspeed._techniques:TechniqueTransform",
            "UnitMasking": ".compat.deepspeed._masks:StructuredMasking",
            "WeightRounding": f"{_QUANTIZERS}:DeepSpeedWeightQuantizer",
            "InputRounding": f"{_QUANTIZERS}:DeepSpeedActivationQuantizer",
            "QuantAct": f"{_QUANTIZERS}:QuantAct",
            "Settled": f"{_QUANTIZERS}:CleanedQuantizer",
            "_SettledGrid": f"{_QUANTIZERS}:_CleanedGrid",
        },
    ),
    "compressor.deferral": ("", {"Deferral": ".compressor.meta_device:MetaDeviceStart"}),
    "compressor.watching": (
        "",
        {
            "GradientWatch": ".compressor.gradient_hooks:GradientHooks",
            "FirstStepWatch": ".compressor.warnings:FirstStepChecks",
        },
    ),
    "formats.matrix": ("", {"Rounding": ".formats:GridParams"}),
    "nn.attention": (".nn.kinds.attention", {}),
    "nn.conv": (".nn.kinds.conv", {}),
    "nn.embedding": (".nn.kinds.embedding", {}),
    "nn.linear": (".nn.kinds.linear", {"_new_joint": ".nn.kind:new_mixed_layer"}),
    "nn.packing": ("", {"RowFactors": "torch.nn:Module"}),
    "plan": (".compressor.plan", {}),
    "pretrained": (".model.save_guard", {}),
    "progress": (
        ".model.load_hooks",
        dict.fromkeys(["_note_counts", "_restore_counts"], ".model.step_state:restore_counters")
        | {"_rerank_pools": ".model.load_hooks:after_load"},
    ),
    "pruning.structured": (".pruning", {"Structure": ".pruning:StructuredPruning"}),
    "quantization.deepspeed_grid": ("", {"DeepSpeedGrid": f"{_QUANTIZERS}:WeightGrid"}),
    "quantization.width": ("", {"Quantization": ".quantization:WeightQuantizer"}),
    "schedule": (".rules.schedule", {}),
    "survey": (".model.ties", {}),
}


def install() -> None:
    """Make each old module importable. The new one is imported only when a name is looked up."""
    for old, (new, renamed) in MOVED.items():
        path = f"{__package__}.{old}"
        module = sys.modules.setdefault(path, ModuleType(path))
        vars(module)["__getattr__"] = partial(_look_up, new, renamed)


def _look_up(new: str, renamed: dict[str, str], name: str) -> Any:
    module, _, new_name = renamed.get(name, f"{new}:{name}").partition(":")
    if not module or name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(module, __package__), new_name)
