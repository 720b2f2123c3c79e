"""The CUDA kernels. They run on torch's current stream, in memory that torch owns.

The allocator reuses a block only for later work on the same stream, so a temporary may be dropped
as soon as its kernel is queued.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...utils.errors import warn
from . import extension
from .extension import address, contiguous, dtype_code


def is_built() -> bool:
    return hasattr(extension.module, "cuda")


@cache
def why_unavailable(device: torch.device) -> str | None:
    """Return why the kernels cannot run on `device`, with one warning; or None if they can."""
    if torch.version.hip is not None:
        return "its GPU kernels are for NVIDIA cards only."
    reason = extension.FAILURE or _probe(device)
    if reason is not None:
        warn(f"torchsparse_ext computes top-k masks on its PyTorch fallback: {reason}")
    return reason


def _probe(device: torch.device) -> str | None:
    if not is_built():
        return "it was built without CUDA; put nvcc on the PATH, then run pip install . in a clone."
    try:
        with torch.cuda.device(device):
            extension.module.cuda.check_device(device.index)
    except RuntimeError as error:
        return (
            f"{error}. The kernels need compute capability 8.0 or later, and a driver as new as "
            "the nvcc that built them."
        )
    return None


def topk_mask(scores: Tensor, k: int, absolute: bool, prefer: Tensor | None) -> Tensor:
    dtype, scores, prefer = dtype_code(scores.dtype), scores.contiguous(), contiguous(prefer)
    kernels, device = extension.module.cuda, scores.get_device()
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    mask = scores.new_empty(scores.shape, dtype=torch.bool)
    nbytes = kernels.topk_workspace_bytes(*scores.shape, multiprocessors)
    workspace = scores.new_empty(nbytes, dtype=torch.uint8)
    with torch.cuda.device(device):
        kernels.topk_mask(
            address(scores), dtype, *scores.shape, k, absolute, address(prefer), address(mask),
            address(workspace), multiprocessors, device, torch.cuda.current_stream().cuda_stream,
        )  # fmt: skip
    return mask


OPS: dict[str, Callable[..., Any]] = {"topk_mask": topk_mask}
