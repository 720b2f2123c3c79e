"""Loads the extension and picks the build of the CPU kernels to use."""

import importlib
import os
from functools import cache
from typing import Any

import torch  # first, so that the extension binds to the OpenMP runtime that torch brings
from torch import Tensor

from ...utils.errors import warn
from ..errors import require_kernel_dtype

ISA_VARIABLE = "TORCHSPARSE_EXT_ISA"
# The variable allows every build whose rank is at most that of the one it names.
_ARM_RANKS = {"baseline": 0, "neon": 1, "neondot": 2}
ISA_RANKS = _ARM_RANKS | {"avx2": 1, "avxvnni": 2, "avx512": 3, "avx512vnni": 4, "amx": 5}

# Numbered as Dtype in csrc/dtype.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

module: Any = None
FAILURE: str | None = None
try:
    module = importlib.import_module("torchsparse_ext._C")
except ImportError as error:
    _is_missing = isinstance(error, ModuleNotFoundError)
    cause = "was not built" if _is_missing else f"failed to load ({error})"
    FAILURE = f"the C++ extension {cause}; install GCC or Clang, then run pip install . in a clone."

# os.environ keeps the C library's environment up to date, where a lookup is several times as fast.
getenv = os.getenv if module is None else module.getenv


@cache
def warn_once() -> None:
    warn(f"torchsparse_ext is on its slow PyTorch fallback: {FAILURE}")


@cache
def builds() -> dict[str, Any]:
    """Return the kernels of each instruction set that this processor has, slowest first."""
    return module.supported_kernels()


@cache
def chosen_isa() -> str:
    cap = os.environ.get(ISA_VARIABLE, "").strip().lower() or "amx"
    if cap not in ISA_RANKS:
        raise ValueError(
            f"{ISA_VARIABLE}: unknown instruction set {cap!r}; choose from {', '.join(ISA_RANKS)}."
        )
    return [isa for isa in builds() if ISA_RANKS[isa] <= ISA_RANKS[cap]][-1]


def cpu_kernels() -> Any:
    return builds()[chosen_isa()]


def call_kernel(name: str, *args: Any) -> Any:
    """Call a CPU kernel on torch's threads. Tensors, which must be contiguous, go as addresses."""
    plain = [
        arg.data_ptr() if hasattr(arg, "data_ptr") else 0 if arg is None else arg for arg in args
    ]
    return getattr(cpu_kernels(), name)(*plain, torch.get_num_threads())


def has_byte_products() -> bool:
    """Return whether the integer kernel can use VNNI or Arm's dot product."""
    return FAILURE is None and chosen_isa().endswith(("vnni", "dot", "amx"))


def dtype_code(dtype: torch.dtype) -> int:
    require_kernel_dtype(dtype)
    return DTYPE_CODES[dtype]


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
