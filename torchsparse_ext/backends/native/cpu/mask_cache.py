"""Caches each mask's index from one training step to the next.

An index is the sorted-slices layout of a mask, without values. A mask can change in ways that
torch's version counter misses (through `.data`, or NumPy), so a cached index is used only after the
mask's bits have been compared with the cached ones. That reads one byte for each weight.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ....formats import MAX_SIDE, Encoding, Slices, parse_layout
from ....formats.bits import ceil_div
from ..extension import call_kernel
from .packed import call_on

# The sparsity and the number of weights from which the sparse products are faster than BLAS.
SPARSE_FROM = 0.6
WEIGHTS_FROM = 1 << 16


class MaskIndex(NamedTuple):
    layout: Slices
    data: Tensor
    steps: int


class _Cached(NamedTuple):
    shape: torch.Size
    bitmask: Tensor
    indexes: dict[bool, MaskIndex]  # True for the index of the transposed mask


# Keyed by the mask's storage, which its views share. An entry is freed with that storage.
_cache = WeakIdKeyDictionary()


def is_transposed(matrix: Tensor) -> bool:
    return not matrix.is_contiguous() and matrix.T.is_contiguous()


def sparse_index(mask: Tensor) -> MaskIndex | None:
    """Return the index of a [rows, cols] mask, or None if it is too dense or small to gain."""
    if mask.numel() < WEIGHTS_FROM or max(mask.shape) > MAX_SIDE:
        return None
    transposed = is_transposed(mask)
    stored = mask.T if transposed else mask.contiguous()
    bitmask, storage = _new_bitmask(stored, *stored.shape), stored.untyped_storage()
    count = call_kernel("pack_mask", stored, *stored.shape, bitmask)
    if count > (1 - SPARSE_FROM) * mask.numel() + 0.5:
        _cache.pop(storage, None)
        return None

    cached = _cache.get(storage)
    if cached is None or cached.shape != stored.shape or not torch.equal(cached.bitmask, bitmask):
        cached = _cache[storage] = _Cached(stored.shape, bitmask, {})
    if transposed not in cached.indexes:
        rows, cols = mask.shape
        cached.indexes[transposed] = _make_index(bitmask, rows, cols, transposed)
    return cached.indexes[transposed]


def _new_bitmask(like: Tensor, rows: int, cols: int) -> Tensor:
    """Return a flat, zeroed bitmask of int64, which torch compares eight times as fast as bytes."""
    return like.new_zeros(ceil_div(rows * ceil_div(cols, 8), 8), dtype=torch.int64)


def _make_index(bitmask: Tensor, rows: int, cols: int, transpose: bool) -> MaskIndex:
    if transpose:
        source, bitmask = bitmask, _new_bitmask(bitmask, rows, cols)
        call_kernel("transpose_bitmask", source, cols, rows, bitmask)
    # parse_layout caches its instances, and with them their edges and offsets.
    layout = parse_layout(Slices(Encoding(rows, cols, torch.float32, None, cols)).key)
    assert isinstance(layout, Slices)
    return MaskIndex(layout, *layout.fill_natively(bitmask, None, partial(call_on, layout)))
