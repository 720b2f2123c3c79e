"""Runs ops on the C++ extension, on torch's sparse kernels, or on a layout's own product."""

from collections.abc import Callable
from typing import Any

import torch

from ...formats.layouts.base import LAYOUTS
from ..errors import Unsupported
from . import cpu, cuda, extension, semi_structured


def find(op: str, device: torch.device) -> Callable[..., Any] | None:
    name, _, action = op.rpartition(".")
    layout = LAYOUTS[name] if name else None
    if layout and layout.linear and action in ("linear", "rounded_linear"):
        return cpu.OPS[action]
    if device.type == "cuda" and op == "plain.linear":
        return semi_structured.linear
    if device.type == "cuda" and op in cuda.OPS:
        if (reason := cuda.why_unavailable(device)) is not None:
            raise Unsupported(reason)
        return cuda.OPS[op]
    if device.type != "cpu" or action not in cpu.OPS or (layout and not layout.cpu_kernels):
        return None
    if extension.FAILURE is not None:
        extension.warn_once()
        raise Unsupported(extension.FAILURE)
    return cpu.OPS[action]


def describe() -> dict[str, Any]:
    if extension.FAILURE is not None:
        return {"available": False, "reason": extension.FAILURE}
    builds = {"isa": extension.chosen_isa(), "supported_isas": list(extension.builds())}
    features = {"openmp": extension.module.openmp, "cuda": cuda.is_built()}
    return {"available": True, "reason": None, **builds, **features}
