"""Every op in plain PyTorch, on any device. This is the specification that the others must meet."""

from collections.abc import Callable
from typing import Any

import torch

from .fake_quantize import fake_quantize, quantize
from .masked_matmul import apply_mask, masked_matmul, masked_outer, pruned_matmul, pruned_outer
from .packed import pack, packed_linear, packed_lookup, rounded_linear
from .topk_mask import topk_mask

_OPS: dict[str, Callable[..., Any]] = {
    "topk_mask": topk_mask,
    "apply_mask": apply_mask,
    "fake_quantize": fake_quantize,
    "quantize": quantize,
    "masked_matmul": masked_matmul,
    "masked_outer": masked_outer,
    "pruned_matmul": pruned_matmul,
    "pruned_outer": pruned_outer,
    "pack": pack,
    "linear": packed_linear,
    "rounded_linear": rounded_linear,
    "lookup": packed_lookup,
}


def find(op: str, device: torch.device) -> Callable[..., Any]:
    """An op on a packed weight is named for its layout, as in "slices.linear"; one serves all."""
    return _OPS[op.rpartition(".")[2]]


def describe() -> dict[str, Any]:
    return {"available": True, "reason": None}
