"""The error that a backend raises for a call that it cannot run."""

import torch

from ..formats import DTYPES


class Unsupported(Exception):
    """A backend has the op but cannot run it here; the message says why.

    The automatic choice moves on to the next backend. If this one was requested, the call fails.
    """


def require_kernel_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES.values():
        raise Unsupported(f"its kernels take float32, bfloat16 and float16, not {dtype}.")
