"""Reads the arguments of a block's call as what the extension takes, and makes the native call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.native import extension
from ..backends.native.cpu.outputs import empty
from .description import NotFusable, Signature
from .native_block import NativeBlock

_UNKNOWN_MASK = "its mask is neither padding at the ends nor causal"


class Call(NamedTuple):
    """Which tokens attend to which."""

    key_spans: np.ndarray | None = None  # [batch, 2]: each sequence's first key, and their end
    is_causal: bool = False
    score_bias: Tensor | None = None


def read_call(signature: Signature, block: NativeBlock, x: Tensor, given: dict[str, Any]) -> Call:
    """Read the arguments other than `x`, which is batch first, or raise NotFusable."""
    s, (batch, length, _) = signature, x.shape
    for name, value in given.items():
        is_known = name in (s.mask, s.padding_mask, s.score_bias, "is_causal") or name in s.ignored
        if not (value is None or value is False or is_known):
            raise NotFusable(f"it was given {name}")
    mask, padding, bias = (given.get(name or "") for name in (s.mask, s.padding_mask, s.score_bias))
    if bias is not None:
        _check_tensor(bias, (block.dtype,))
        if bias.shape != (batch, block.heads, length, length):
            raise NotFusable(f"its {s.score_bias} has an unknown shape")
        bias = bias.float().contiguous()

    if s.padding_mask:
        allowed = _allowed_by_torch_masks(mask, padding, block.dtype, batch, length)
    elif mask is not None:
        _check_tensor(mask, (block.dtype, torch.bool) if s.uses_sdpa else (block.dtype,))
        allowed = mask.numpy() if mask.dtype is torch.bool else _allowed_by_additive_mask(mask)
    else:
        allowed = None
    is_flagged = bool(given.get("is_causal"))
    if allowed is None:
        spans, is_causal = None, is_flagged and s.uses_sdpa
    else:
        spans, is_causal = _find_spans(allowed, batch, length)
    # Libraries differ on which wins where the flag and the mask disagree.
    if is_flagged and not is_causal and (length > 1 or allowed is None):
        raise NotFusable("is_causal disagrees with its mask")
    return Call(spans, is_causal, bias)


def run_natively(
    blocks: Sequence[NativeBlock], x: Tensor, call: Call, needs_padding: bool = True
) -> Tensor:
    """Return x after the blocks. Unless it `needs_padding`, what follows the keys is zeros."""
    x, (batch, length, _), spans = x.contiguous(), x.shape, None
    if call.key_spans is not None:
        tokens = np.full(batch, length) if needs_padding else call.key_spans[:, 1]
        spans = torch.from_numpy(np.column_stack([tokens, call.key_spans]).astype(np.int64, "C"))
    y, sequences = empty(x, x.shape), extension.module.Sequences(batch, length, call.is_causal)
    structs, dtype = [block.struct for block in blocks], extension.DTYPE_CODES[x.dtype]
    extension.call_kernel("run_blocks", structs, sequences, spans, call.score_bias, x, dtype, y)
    return y


def _check_tensor(tensor: Any, dtypes: tuple[torch.dtype, ...]) -> None:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not (is_plain and tensor.is_cpu and tensor.dtype in dtypes):
        raise NotFusable("a mask or bias is not a plain CPU tensor of a dtype that it takes")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise NotFusable("a mask or bias needs a gradient")


def _allowed_by_additive_mask(mask: Tensor) -> np.ndarray:
    allowed = mask == 0
    if not (allowed | (mask <= torch.finfo(mask.dtype).min)).all():
        raise NotFusable(_UNKNOWN_MASK)
    return allowed.numpy()


def _allowed_by_torch_masks(
    pairs: Any, padding: Any, dtype: torch.dtype, batch: int, length: int
) -> np.ndarray | None:
    """Merge the masks of `nn.MultiheadAttention`, in which True forbids attention."""
    allowed = None
    for mask, shape in ((pairs, (1, 1, length, length)), (padding, (batch, 1, 1, length))):
        if mask is not None:
            _check_tensor(mask, (dtype, torch.bool))
            if mask.shape != (shape[0] * shape[2], length):
                raise NotFusable(_UNKNOWN_MASK)
            own = ~mask.numpy() if mask.dtype is torch.bool else _allowed_by_additive_mask(mask)
            allowed = own.reshape(shape) if allowed is None else allowed & own.reshape(shape)
    return allowed


def _find_spans(allowed: np.ndarray, batch: int, length: int) -> tuple[np.ndarray, bool]:
    """Return the keys' spans in a [batch, 1, queries, keys] mask, and whether it is causal."""
    if allowed.shape not in {(b, 1, q, length) for b in (1, batch) for q in (1, length)}:
        raise NotFusable(_UNKNOWN_MASK)
    keys, positions = allowed[:, 0, -1], np.arange(length)
    first = keys.argmax(1)[:, None]
    end = first + keys.sum(1)[:, None]
    inside = ((first <= positions) & (positions < end))[:, None, None]
    # What a query with no key gives depends on the implementation, so that is left to it.
    if (first == end).any():
        raise NotFusable(_UNKNOWN_MASK)
    is_causal = not (allowed == inside).all()
    if is_causal and (first.any() or (allowed != (inside & np.tri(length, dtype=bool))).any()):
        raise NotFusable(_UNKNOWN_MASK)
    return np.broadcast_to(np.hstack([first, end]), (batch, 2)), is_causal
