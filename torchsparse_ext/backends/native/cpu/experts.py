"""The product of a packed stack of experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import extension
from .layers import native_layer
from .outputs import empty


def try_experts(packed: Any, inputs: Any, x: Tensor, counts: Sequence[int]) -> Tensor | None:
    """Multiply the `counts` tokens of each expert by its rows, or return None if no kernel can."""
    (rows, cols), experts = packed.shape, len(counts)
    layer = native_layer(packed, inputs, x)
    if layer is None or rows % experts or min(counts) < 0 or x.shape != (sum(counts), cols):
        return None
    floats = x.float().contiguous()
    y = empty(floats, (len(x), rows // experts))
    sizes = torch.tensor(counts, dtype=torch.int64, device="cpu")
    extension.call_kernel("multiply_experts", layer, experts, sizes, floats, cols, y)
    return y.to(x.dtype)
