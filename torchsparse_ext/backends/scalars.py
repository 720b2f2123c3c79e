"""Reads a bit width or a step count that is held on a CUDA device, without waiting for it.

The owner of such a tensor notes each value that it writes. Any other tensor, and one that has been
written to since, is read from the device.
"""

import torch
from torch import Tensor

from .memo import SEES_WRITES, Memo

_NOTED: Memo[int] = Memo()
_OVERWRITTEN = "a bit width or step count was overwritten through .data; write to the buffer itself"


def _is_countable(scalar: Tensor) -> bool:
    """Return whether it is a plain integer scalar with values, whose writes torch counts."""
    if not SEES_WRITES or type(scalar) is not Tensor or scalar.dtype != torch.int64:
        return False
    return not (scalar.dim() or scalar.is_meta or scalar.is_inference())


def note_scalar(scalar: Tensor, value: int | None) -> None:
    """Record that `scalar` holds `value`, if that is known."""
    if value is not None and _is_countable(scalar) and scalar.is_cuda:
        _NOTED.set(scalar, value)


def noted_scalar(scalar: Tensor) -> int | None:
    """Return its value, if that can be had without waiting."""
    if not _is_countable(scalar):
        return None
    return int(scalar) if scalar.is_cpu else _NOTED.get(scalar)


def note_present_value(scalar: Tensor) -> None:
    """Wait for it now, so that `read_scalar` need not."""
    if _is_countable(scalar) and scalar.is_cuda:
        note_scalar(scalar, int(scalar))


def write_scalar_(scalar: Tensor, value: int) -> None:
    note_scalar(scalar.fill_(value), value)


def read_scalar(scalar: Tensor | int) -> int:
    """Return `int(scalar)`."""
    if not isinstance(scalar, Tensor) or not scalar.is_cuda or torch.compiler.is_compiling():
        return int(scalar)
    # A CUDA graph would keep this value for ever, so its capture fails on the read instead.
    if torch.cuda.is_current_stream_capturing() or (value := noted_scalar(scalar)) is None:
        return int(scalar)
    torch._assert_async(scalar == value, _OVERWRITTEN)  # torch counts no write through `.data`
    return value
