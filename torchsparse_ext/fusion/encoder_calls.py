"""Reads the arguments of an encoder's block as what the extension takes."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .description import NotFusable
from .masks import UNKNOWN_MASK, allowed_by_mask, allowed_by_torch_masks, check_tensor, key_spans
from .native_block import NativeBlock


class EncoderCall(NamedTuple):
    """Which tokens attend to which. All the blocks of one native call share it."""

    key_spans: np.ndarray | None = None  # [batch, 2]: each sequence's first key, and their end
    is_causal: bool = False
    score_bias: Tensor | None = None


def read_encoder_call(block: NativeBlock, x: Tensor, given: dict[str, Any]) -> EncoderCall:
    """Read the arguments other than `x`, which is batch first, or raise NotFusable."""
    s, (batch, length, _) = block.signature, x.shape
    s.check_names(given, s.padding_mask, s.score_bias, "is_causal")
    mask, padding, bias = (given.get(name or "") for name in (s.mask, s.padding_mask, s.score_bias))
    if bias is not None:
        check_tensor(bias, (block.dtype,))
        if bias.shape != (batch, block.heads, length, length):
            raise NotFusable(f"its {s.score_bias} has an unknown shape")
        bias = bias.float().contiguous()

    if s.padding_mask:
        allowed = allowed_by_torch_masks(mask, padding, block.dtype, batch, length)
    else:
        allowed = None if mask is None else allowed_by_mask(mask, s, block.dtype)
    is_flagged = bool(given.get("is_causal"))
    if allowed is None:
        spans, is_causal = None, is_flagged and s.uses_sdpa
    else:
        spans, is_causal = _spans_by_sequence(allowed, batch, length)
    # Libraries differ on which wins where the flag and the mask disagree.
    if is_flagged and not is_causal and (length > 1 or allowed is None):
        raise NotFusable("is_causal disagrees with its mask")
    return EncoderCall(spans, is_causal, bias)


def _spans_by_sequence(allowed: np.ndarray, batch: int, length: int) -> tuple[np.ndarray, bool]:
    """Return the keys that each sequence's last query sees, and whether the mask is causal."""
    if allowed.shape[-1:] != (length,):
        raise NotFusable(UNKNOWN_MASK)
    by_query = key_spans(allowed, batch, length)
    last = by_query[:, -1:]
    # What a query with no key gives depends on the implementation, so that is left to it.
    if (last[..., 0] == last[..., 1]).any():
        raise NotFusable(UNKNOWN_MASK)
    is_causal = bool((by_query != last).any())
    if is_causal:
        ends = np.minimum(last[..., 1], np.arange(1, length + 1))
        if by_query[..., 0].any() or (by_query[..., 1] != ends).any():
            raise NotFusable(UNKNOWN_MASK)
    return last[:, 0], is_causal
