"""The sorted-slices pattern of each mask, kept from one training step to the next.

A mask can change in ways that torch does not count (through `.data`, or NumPy), so a kept pattern
is trusted only while the mask's bits are the same. Comparing them reads a byte for each weight.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ....formats import MAX_SIDE, Encoding, Slices, parse_layout
from ....formats.bits import ceil_div
from ..extension import address, cpu_kernels
from .packed import fill_slices

# From this share of zeros and this many weights the sparse products are ahead of BLAS.
SPARSE_FROM = 0.6
WEIGHTS_FROM = 1 << 16


class Pattern(NamedTuple):
    layout: Slices
    data: Tensor
    steps: int


class _Kept(NamedTuple):
    shape: torch.Size
    bitmask: Tensor
    patterns: dict[bool, Pattern]  # by whether they are of the transposed mask


# By the mask's storage, which its views share. An entry goes when that does.
_kept = WeakIdKeyDictionary()


def lies_transposed(matrix: Tensor) -> bool:
    return not matrix.is_contiguous() and matrix.T.is_contiguous()


def sparse_pattern(mask: Tensor) -> Pattern | None:
    """The pattern of a [rows, cols] mask, or None where it is too full or too small to pay."""
    if mask.numel() < WEIGHTS_FROM or max(mask.shape) > MAX_SIDE:
        return None
    transposed = lies_transposed(mask)
    stored = mask.T if transposed else mask.contiguous()
    bitmask, storage = _new_bitmask(stored, *stored.shape), stored.untyped_storage()
    count = cpu_kernels().pack_mask(
        address(stored), *stored.shape, address(bitmask), torch.get_num_threads()
    )
    if count > (1 - SPARSE_FROM) * mask.numel() + 0.5:
        _kept.pop(storage, None)
        return None

    kept = _kept.get(storage)
    if kept is None or kept.shape != stored.shape or not torch.equal(kept.bitmask, bitmask):
        kept = _kept[storage] = _Kept(stored.shape, bitmask, {})
    if transposed not in kept.patterns:
        rows, cols = mask.shape
        kept.patterns[transposed] = _make_pattern(bitmask, rows, cols, transposed)
    return kept.patterns[transposed]


def _new_bitmask(like: Tensor, rows: int, cols: int) -> Tensor:
    """Flat, and in whole int64 with a zeroed end, which torch compares eight times as fast."""
    return like.new_zeros(ceil_div(rows * ceil_div(cols, 8), 8), dtype=torch.int64)


def _make_pattern(bitmask: Tensor, rows: int, cols: int, transpose: bool) -> Pattern:
    if transpose:
        source, bitmask = bitmask, _new_bitmask(bitmask, rows, cols)
        cpu_kernels().transpose_bitmask(
            address(source), cols, rows, address(bitmask), torch.get_num_threads()
        )
    # By way of its key, for the one instance whose edges and offsets are worked out already.
    layout = parse_layout(Slices(Encoding(rows, cols, torch.float32, None, cols)).key)
    assert isinstance(layout, Slices)
    return Pattern(layout, *fill_slices(layout, bitmask, None))
