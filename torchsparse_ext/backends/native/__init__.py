"""Calls into the C++ extension, and into the sparse kernels that torch brings."""

from collections.abc import Callable
from typing import Any

import torch

from ..errors import Unsupported
from . import cpu, cuda, extension, semi_structured


def find(op: str, device: torch.device) -> Callable[..., Any] | None:
    if device.type == "cuda" and op == "plain.linear":
        return semi_structured.linear
    if device.type == "cuda" and op in cuda.OPS:
        if (obstacle := cuda.obstacle(device)) is not None:
            raise Unsupported(obstacle)
        return cuda.OPS[op]
    if device.type != "cpu" or op not in cpu.OPS:
        return None
    if extension.FAILURE is not None:
        extension.warn_once()
        raise Unsupported(extension.FAILURE)
    return cpu.OPS[op]


def describe() -> dict[str, Any]:
    if extension.FAILURE is not None:
        return {"available": False, "reason": extension.FAILURE}
    return {
        "available": True,
        "reason": None,
        "isa": extension.chosen_isa(),
        "supported_isas": list(extension.builds()),
        "openmp": extension.module.openmp,
        "cuda": cuda.is_built(),
    }
