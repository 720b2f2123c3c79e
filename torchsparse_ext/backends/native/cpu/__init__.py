"""The CPU kernels. Every tensor whose address crosses is contiguous and held in a local."""

from collections.abc import Callable
from typing import Any

from . import masks, packed, quantization, training

OPS: dict[str, Callable[..., Any]] = {
    "topk_mask": masks.topk_mask,
    "apply_mask": masks.apply_mask,
    "fake_quantize": quantization.fake_quantize,
    "quantize": quantization.quantize,
    "masked_matmul": training.masked_matmul,
    "masked_outer": training.masked_outer,
    "pruned_matmul": training.pruned_matmul,
    "pruned_outer": training.pruned_outer,
    "slices.pack": packed.pack_slices,
    "blocks.pack": packed.pack_slices,
    "panels.pack": packed.pack_panels,
}
for _name in ("slices", "blocks", "panels"):
    OPS[f"{_name}.linear"] = packed.linear
    OPS[f"{_name}.rounded_linear"] = packed.linear
    OPS[f"{_name}.lookup"] = packed.lookup
