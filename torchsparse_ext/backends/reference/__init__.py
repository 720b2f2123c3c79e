"""Every op in plain PyTorch, on any device. This is the specification that the others must meet."""

from collections.abc import Callable
from typing import Any

import torch

from .fake_quantize import fake_quantize, quantize
from .full_range import full_range_fake_quantize, full_range_quantize
from .masked_matmul import (
    apply_mask,
    masked_matmul,
    masked_outer,
    measure_mask,
    pruned_matmul,
    pruned_outer,
)
from .packed import expert_linear, linear, lookup, pack, rounded_linear
from .topk_mask import topk_mask

_FUNCTIONS: list[Callable[..., Any]] = [
    *(topk_mask, apply_mask, fake_quantize, quantize),
    *(full_range_fake_quantize, full_range_quantize),
    *(masked_matmul, masked_outer, pruned_matmul, pruned_outer, measure_mask),
    *(pack, linear, rounded_linear, expert_linear, lookup),
]
_OPS = {function.__name__: function for function in _FUNCTIONS}


def find(op: str, device: torch.device) -> Callable[..., Any]:
    """Return the function for `op`, ignoring the layout in a name such as "slices.linear"."""
    return _OPS[op.rpartition(".")[2]]


def describe() -> dict[str, Any]:
    return {"available": True, "reason": None}
