"""Exact top-k masks."""

import torch
from torch import Tensor

from .. import backends
from ._checks import ANY_FLOAT, check_companion, check_dtype, check_tensors, whole_number
from ._library import as_rows, define


def topk_mask(scores: Tensor, k: int, *, dim: int | None = None, absolute: bool = False) -> Tensor:
    """Return a bool mask of exactly the `k` highest scores, in the whole tensor or along `dim`.

    Ties go to the lowest index, and NaN ranks highest. With `absolute`, magnitudes are ranked.
    """
    check_tensors("topk_mask", scores=scores)
    return _op(scores.detach(), whole_number("topk_mask", "k", k), dim, absolute, None)


def topk_mask_preferring(scores: Tensor, k: int, dim: int | None, prefer: Tensor | None) -> Tensor:
    """Return a top-k mask by magnitude, in which all entries that `prefer` marks rank first."""
    return _op(scores.detach(), k, dim, True, prefer)


def _fake(scores: Tensor, k: int, dim: int | None, absolute: bool, prefer: Tensor | None) -> Tensor:
    _check(scores, k, dim, absolute, prefer)
    return scores.new_empty(scores.shape, dtype=torch.bool)


def _check(scores: Tensor, k: int, dim: int | None, absolute: bool, prefer: Tensor | None) -> None:
    check_dtype("topk_mask", "scores", scores, ANY_FLOAT)
    check_companion("topk_mask", "prefer", prefer, torch.bool, scores.shape, scores)
    if prefer is not None and not absolute:
        raise ValueError("topk_mask: prefer needs absolute=True.")
    if dim is not None and not -scores.dim() <= dim < scores.dim():
        raise ValueError(f"topk_mask: shape {list(scores.shape)} has no dim {dim}.")
    size = scores.numel() if dim is None else scores.shape[dim]
    if not 0 <= k <= size:
        raise ValueError(f"topk_mask: k must be between 0 and the {size} scores ranked, found {k}.")


def _compute(
    scores: Tensor, k: int, dim: int | None, absolute: bool, prefer: Tensor | None
) -> Tensor:
    _check(scores, k, dim, absolute, prefer)

    def rows(tensor: Tensor) -> Tensor:
        return tensor.reshape(1, -1) if dim is None else as_rows(tensor.movedim(dim, -1))

    preferred = None if prefer is None else rows(prefer)
    mask = backends.run("topk_mask", scores.device, rows(scores), k, absolute, preferred)
    if dim is None:
        return mask.reshape(scores.shape)
    return mask.reshape(scores.movedim(dim, -1).shape).movedim(-1, dim).contiguous()


_op = define(
    "topk_mask(Tensor scores, SymInt k, int? dim, bool absolute, Tensor? prefer) -> Tensor",
    _compute,
    _fake,
)
