"""Exact top-k selection."""

import torch
from torch import Tensor


def sort_keys(scores: Tensor, absolute: bool, prefer: Tensor | None) -> Tensor:
    """Integers in the order of the scores: NaN above infinity, all NaNs equal, -0 equal to +0."""
    floats = scores if scores.dtype == torch.float64 else scores.float()
    integers = torch.int64 if scores.dtype == torch.float64 else torch.int32
    highest = torch.iinfo(integers).max
    # The bits of a non-negative float, read as an integer, grow with its value.
    keys = floats.abs().view(integers).masked_fill(floats.isnan(), highest - 1)
    if not absolute:
        keys = torch.where(floats < 0, -keys, keys)
    return keys if prefer is None else torch.where(prefer, keys, keys - highest)


def topk_mask(scores: Tensor, k: int, absolute: bool, prefer: Tensor | None) -> Tensor:
    """The k highest of each row of [rows, cols]; among equals, the first.

    `prefer` comes only with `absolute`, and ranks what it marks above everything else.
    """
    if k == 0:
        return scores.new_zeros(scores.shape, dtype=torch.bool)
    keys = sort_keys(scores, absolute, prefer)
    threshold = keys.topk(k, sorted=False).values.amin(1, keepdim=True)
    above, tied = keys > threshold, keys == threshold
    places_left = k - above.sum(1, keepdim=True)
    return above | (tied & (tied.cumsum(1) <= places_left))
