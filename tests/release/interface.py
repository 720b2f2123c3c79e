"""Reads the public interface as plain data: signatures, op schemas and command-line flags."""

import dataclasses
import importlib
import inspect

import torch
from typer.main import get_command

import torchsparse_ext as tsx

MODULES = [
    "",
    ".ops",
    ".plots",
    *(f".integrations.{name}" for name in ("transformers", "lightning", "peft")),
    *(f".compat.{name}" for name in ("deepspeed", "modelscope", "torch_ao")),
    *(
        f".compat.deepspeed.{name}"
        for name in ("basic_layer", "compress", "config", "helper", "scheduler", "utils")
    ),
]
TRAINING = ["from_dense", "forward", "mask", "effective_weight", "prune_"]
PACKED = ["from_dense", "forward", "weight", "to_dense"]
# What docs/api.md lists of our own classes. Those that mirror another library are public whole.
MEMBERS = {
    "Compressor": [
        *("attach", "step", "calibrate", "finalize", "pack"),
        *("needs_calibration", "steps", "total_steps"),
    ],
    "Distillation": ["__call__", "attach"],
    **dict.fromkeys(["SparseLinear", "SparseConv1D", "SparseConv2d", "SparseEmbedding"], TRAINING),
    **dict.fromkeys(["PackedLinear", "PackedEmbedding"], PACKED),
}


def parameters_of(function):
    """Return [name, kind, default] for each parameter, or None for a value that is no function."""
    if not callable(function):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def members_of(module, name, cls):
    if module == "":
        return MEMBERS.get(name, [])
    if module.startswith(".compat") and issubclass(cls, torch.nn.Module):
        has = [key for key in dir(cls) if key.endswith(("_enabled", "_pruning_mask"))]
        return ["forward", *has, *["convert"] * hasattr(cls, "convert")]
    return [key for key in vars(cls) if not key.startswith("_")]


def signatures():
    found = {}
    for path in MODULES:
        module = importlib.import_module(f"torchsparse_ext{path}")
        for name in module.__all__:
            value, where = getattr(module, name), f"{module.__name__}.{name}"
            is_made_by_a_call = name in ("Compressor", "PackedLinear", "PackedEmbedding")
            found[where] = None if is_made_by_a_call or name == "Priority" else parameters_of(value)
            for member in members_of(path, name, value) if inspect.isclass(value) else ():
                found[f"{where}.{member}"] = parameters_of(getattr(value, member))
    return found


def report_fields():
    report = tsx.report(torch.nn.Linear(1, 1))
    return [field.name for field in dataclasses.fields(report.layers[0])]


def op_schemas(names):
    return {name: str(getattr(torch.ops.torchsparse_ext, name).default._schema) for name in names}


def flags():
    """Return each verb's arguments and flags: whether required, and whether they take a value."""
    from torchsparse_ext.cli.commands import app

    return {
        verb: {
            flag: {"required": p.required, "takes_value": not getattr(p, "is_flag", False)}
            for p in command.params
            for flag in p.opts
        }
        for verb, command in get_command(app).commands.items()
    }
