"""Exact top-k selection."""

import torch
from torch import Tensor


def sort_keys(scores: Tensor, absolute: bool, prefer: Tensor | None) -> Tensor:
    """Return integers that sort as the scores do, with all NaNs above infinity and -0 == +0."""
    floats = scores if scores.dtype == torch.float64 else scores.float()
    integers = torch.int64 if scores.dtype == torch.float64 else torch.int32
    highest = torch.iinfo(integers).max
    # The bits of a non-negative float, read as an integer, grow with its value.
    keys = floats.abs().view(integers).masked_fill(floats.isnan(), highest - 1)
    if not absolute:
        keys = torch.where(floats < 0, -keys, keys)
    return keys if prefer is None else torch.where(prefer, keys, keys - highest)


def topk_mask(scores: Tensor, k: int, absolute: bool, prefer: Tensor | None) -> Tensor:
    """Mark the k highest scores in each row of [rows, cols]; ties go to the lowest index.

    `prefer` is given only with `absolute`. The scores that it marks rank above all others.
    """
    if k == 0:
        return scores.new_zeros(scores.shape, dtype=torch.bool)
    keys = sort_keys(scores, absolute, prefer)
    threshold = keys.topk(k, sorted=False).values.amin(1, keepdim=True)
    above, tied = keys > threshold, keys == threshold
    places_left = k - above.sum(1, keepdim=True)
    return above | (tied & (tied.cumsum(1) <= places_left))
