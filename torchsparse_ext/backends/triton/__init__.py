"""The Triton kernels. Triton itself is imported when an op first needs it."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.torch_version import TorchVersion

from ...utils.errors import warn
from ..errors import Unsupported

# The module and function behind each op.
_OPS = {
    "apply_mask": ("apply_mask", "apply_mask"),
    "fake_quantize": ("fake_quantize", "fake_quantize"),
    "full_range_fake_quantize": ("fake_quantize", "full_range_fake_quantize"),
    "measure_mask": ("live_share", "measure_mask"),
    "masked_matmul": ("routes", "masked_matmul"),
    "masked_outer": ("routes", "masked_outer"),
    "panels.linear": ("routes", "packed_linear"),
    "panels.expert_linear": ("routes", "expert_linear"),
    "panels.lookup": ("packed_lookup", "packed_lookup"),
}

# Compiled by an older Triton, the kernels overflow shared memory and divide inexactly.
_OLDEST = "3.6"

_NOT_INSTALLED = "Triton is not installed; run pip install '.[triton]' in a clone."
_NEEDS_GPU = "it needs a GPU, or TRITON_INTERPRET=1 in the environment before Python starts."


def find(op: str, device: torch.device) -> Callable[..., Any] | None:
    if op not in _OPS:
        return None
    if (reason := _why_unavailable_on(device)) is not None:
        raise Unsupported(reason)
    return _load(op)


def describe() -> dict[str, Any]:
    if (reason := _why_unavailable()) is not None:
        return {"available": False, "reason": reason}
    return {"available": True, "reason": None, "interpreted": _interpreted()}


def _why_unavailable() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return _NOT_INSTALLED
    if not _interpreted() and torch.cuda.device_count() == 0:
        return _NEEDS_GPU
    try:
        version = importlib.import_module("triton").__version__  # its wheels go by several names
    except Exception as error:
        return f"Triton failed to load ({error}); install the release that torch asks for."
    if TorchVersion(version) < _OLDEST:
        return f"Triton {version} is older than {_OLDEST}; upgrade to torch 2.10, which brings it."
    return None


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@cache
def _load(op: str) -> Callable[..., Any]:
    module, function = _OPS[op]
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)


@cache
def _why_unavailable_on(device: torch.device) -> str | None:
    """Return why the kernels cannot run on `device`, or None. For a GPU, also warn once."""
    if device.type != "cuda":
        if device.type == "cpu" and _interpreted():
            return _why_unavailable()
        return f"the tensors are on {device}, and {_NEEDS_GPU}"
    reason = _why_unavailable() or _probe(device)
    if reason is not None:
        warn(f"torchsparse_ext is on its slow PyTorch fallback: {reason}")
    return reason


def _probe(device: torch.device) -> str | None:
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return f"Triton needs compute capability 8.0 or later, which {device} lacks."
    try:
        importlib.import_module(f"{__name__}.launch").card(device)
    except Exception as error:  # Triton builds its driver here, and that fails in many ways
        return f"Triton failed to start ({error}); it needs a C compiler and Python's headers."
    return None
