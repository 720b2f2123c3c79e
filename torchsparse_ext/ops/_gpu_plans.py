"""Sends an ordinary call on a GPU straight to the launch that was planned for its shapes.

A call's signature holds all that its op would check, and all that chooses its kernel. So the op's
checks and the planning run once for each signature, and later calls only look theirs up.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import profiler
from torch.nn import Parameter

from .. import backends
from ..backends.dispatch import allows_tf32, requested
from ..backends.errors import Unsupported
from ..backends.memo import version_of
from ..backends.modes import is_plain_call
from ..formats import KernelLayout

_MOST_PLANS = 4096  # each length of prompt adds some, so all are dropped when there are this many
_PLAIN_TYPES = (Parameter, Tensor)

_PLANS: dict[tuple[Any, ...], tuple[Any, ...]] = {}


def _signature(x: Tensor, bias: Any) -> tuple[Any, ...] | None:
    """Return the part of a signature that all products share, or None if the op must run."""
    if not is_plain_call(x) or profiler._is_profiler_enabled or not x.data_ptr():
        return None
    dtype = x.dtype
    shared = x.shape, dtype, x.get_device(), requested(), dtype is torch.float32 and allows_tf32()
    if bias is None:
        return shared
    if type(bias) not in _PLAIN_TYPES or (bias.requires_grad and is_grad_enabled()):
        return None
    return *shared, bias.shape, bias.dtype, bias.get_device()


def needs_only_autograd(x: Tensor, weight: Any, mask: Any, bias: Any) -> bool:
    """Return whether a masked product could take its plan, were gradients off."""
    return (
        is_plain_call(x, may_need_grad=True)
        and is_grad_enabled()
        and type(weight) in _PLAIN_TYPES
        and type(mask) is Tensor
        and (bias is None or type(bias) in _PLAIN_TYPES)
    )


def _keep(signature: tuple[Any, ...], *plan: Any) -> tuple[Any, ...]:
    if len(_PLANS) >= _MOST_PLANS:
        _PLANS.clear()
    _PLANS[signature] = plan
    return plan


def try_packed_linear(
    x: Tensor, data: Any, key: str, bias: Tensor | None, check: Callable[..., KernelLayout]
) -> Tensor | None:
    """Return the product with a packed weight, or None. `check` is the op's check."""
    if (shared := _signature(x, bias)) is None or type(data) is not Tensor:
        return None
    signature = shared, key, data.get_device(), data.nbytes
    if (plan := _PLANS.get(signature)) is None:
        layout = check(x, data, key, bias)
        multiply = backends.plan(f"{layout.name}.linear", x.device, layout, data, x, bias)
        plan = _keep(signature, multiply, layout)
    try:
        return plan[0](plan[1], data, x, bias)
    except Unsupported:  # the op will find another backend
        return None


def try_masked_matmul(
    x: Tensor, weight: Any, mask: Any, bias: Tensor | None, check: Callable[..., None]
) -> Tensor | None:
    """Return the product with a masked weight, or None. `check` is the op's check."""
    if (
        (shared := _signature(x, bias)) is None
        or type(weight) not in _PLAIN_TYPES
        or type(mask) is not Tensor
        or (weight.requires_grad and is_grad_enabled())
        or not x.is_contiguous()
    ):
        return None
    # The mask's values choose the kernel, so each mask has a plan of its own, until it changes.
    layout = weight.shape, weight.stride(), weight.dtype, weight.get_device()
    signature = shared, layout, id(mask), mask.data_ptr(), mask.shape, mask.stride()
    plan, version = _PLANS.get(signature), version_of(mask)
    if plan is None or plan[1]() is not mask or plan[2] != version:
        check(x, weight, mask, bias)
        multiply = backends.plan("masked_matmul", x.device, x, weight, mask, bias)
        plan = _keep(signature, multiply, weakref.ref(mask), version)
    try:
        return plan[0](x, weight, mask, bias)
    except Unsupported:
        return None
