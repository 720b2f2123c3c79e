"""Reads attention masks as which keys each query may see."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .description import NotFusable, Signature

UNKNOWN_MASK = "its mask is of a kind that the kernels do not know"


def check_tensor(tensor: Any, dtypes: tuple[torch.dtype, ...]) -> None:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not (is_plain and tensor.is_cpu and tensor.dtype in dtypes):
        raise NotFusable("an argument is not a plain CPU tensor of a dtype that it takes")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise NotFusable("an argument needs a gradient")


def allowed_by_mask(mask: Any, signature: Signature, dtype: torch.dtype) -> np.ndarray:
    """Read a mask of Transformers', in which True allows attention."""
    check_tensor(mask, (dtype, torch.bool) if signature.uses_sdpa else (dtype,))
    return mask.numpy() if mask.dtype is torch.bool else _allowed_by_additive_mask(mask)


def allowed_by_torch_masks(
    pairs: Any, padding: Any, dtype: torch.dtype, batch: int, length: int
) -> np.ndarray | None:
    """Merge the masks of `nn.MultiheadAttention`, in which True forbids attention."""
    allowed = None
    for mask, shape in ((pairs, (1, 1, length, length)), (padding, (batch, 1, 1, length))):
        if mask is not None:
            check_tensor(mask, (dtype, torch.bool))
            if mask.shape != (shape[0] * shape[2], length):
                raise NotFusable(UNKNOWN_MASK)
            own = ~mask.numpy() if mask.dtype is torch.bool else _allowed_by_additive_mask(mask)
            allowed = own.reshape(shape) if allowed is None else allowed & own.reshape(shape)
    return allowed


def key_spans(allowed: np.ndarray, batch: int, queries: int) -> np.ndarray:
    """Return each query's first key and their end, for a [batch, 1, queries, keys] mask.

    The result is [batch, queries, 2], and may be broadcast. A mask with gaps is refused.
    """
    if allowed.shape[:-1] not in {(b, 1, q) for b in (1, batch) for q in (1, queries)}:
        raise NotFusable(UNKNOWN_MASK)
    rows = allowed[:, 0, :1] if allowed.strides[2] == 0 else allowed[:, 0]
    first, count = rows.argmax(2), np.count_nonzero(rows, 2)
    if ((first + count != rows.shape[2] - rows[..., ::-1].argmax(2)) & (count > 0)).any():
        raise NotFusable(UNKNOWN_MASK)
    return np.broadcast_to(np.stack([first, first + count], 2), (batch, queries, 2))


def _allowed_by_additive_mask(mask: Tensor) -> np.ndarray:
    allowed = mask == 0
    if not (allowed | (mask <= torch.finfo(mask.dtype).min)).all():
        raise NotFusable(UNKNOWN_MASK)
    return allowed.numpy()
