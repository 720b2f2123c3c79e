"""Tells whether a call may go straight to its kernel, without torch's dispatcher.

The dispatcher and an op's checks take several times as long as a small layer's kernel, or a launch.
Only a call that is traced, profiled, differentiated, autocast or invalid needs them.
"""

from typing import Any

import torch
from torch import _C, Tensor, is_grad_enabled
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary


def _has_active_mode() -> Any:
    """Return whether a mode is on for which torch has no public test, or only a slower one."""
    return (
        forward_ad._current_level >= 0
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or _C._is_any_autocast_enabled()
    )


def _can_read_modes() -> bool:
    readers = ("_len_torch_dispatch_stack", "_are_functorch_transforms_active", "_is_tracing")
    try:
        _has_active_mode()  # it stops at the first mode that is on
    except (AttributeError, TypeError):
        return False
    has_all = all(hasattr(_C, name) for name in (*readers, "_is_any_autocast_enabled"))
    return has_all and hasattr(profiler, "_is_profiler_enabled")


# If a release of torch drops one of those private names, every call goes through the op.
_CAN_READ_MODES = _can_read_modes()


def is_plain_call(x: Any, may_need_grad: bool = False) -> bool:
    """Return whether a kernel may be called on `x` with no op around it, profilers aside."""
    return not (
        is_compiling()
        or type(x) is not Tensor
        or has_torch_function_unary(x)  # for a plain tensor, whether a function mode is on
        or (x.requires_grad and not may_need_grad and is_grad_enabled())
        or x.layout is not torch.strided
        or x.is_nested
        or x.is_neg()
        or not _CAN_READ_MODES
        or _has_active_mode()
    )
