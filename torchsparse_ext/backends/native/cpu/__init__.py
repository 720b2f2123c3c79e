"""The CPU kernels. A tensor passed to one must be contiguous, and stay alive during the call."""

from collections.abc import Callable
from typing import Any

from . import masks, packed, quantization, training

# Each function is named for its op. Those in `packed` serve every layout with `cpu_kernels`.
_FUNCTIONS: list[Callable[..., Any]] = [
    *(masks.topk_mask, masks.apply_mask, quantization.fake_quantize, quantization.quantize),
    *(quantization.full_range_fake_quantize, quantization.full_range_quantize),
    *(training.masked_matmul, training.masked_outer, training.pruned_matmul, training.pruned_outer),
    *(packed.pack, packed.linear, packed.lookup),
]
OPS = {function.__name__: function for function in _FUNCTIONS} | {"rounded_linear": packed.linear}
