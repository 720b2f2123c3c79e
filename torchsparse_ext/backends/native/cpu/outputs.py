"""Allocates the kernels' output tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....utils.paging import paged
from .. import extension

# glibc may map an allocation this large afresh each time, so that every page of it faults.
HUGE_PAGES_FROM = 4 << 20
_PAGED_FROM = 32 << 20  # as a language model's rounded head is


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    out = like.new_empty(shape, dtype=dtype)
    return on_huge_pages(paged(out) if out.nbytes >= _PAGED_FROM else out)


def on_huge_pages(out: Tensor) -> Tensor:
    """Ask for huge pages behind a large tensor that nothing has written yet, and return it."""
    if out.nbytes >= HUGE_PAGES_FROM:
        extension.module.advise_huge_pages(out.data_ptr(), out.nbytes)
    return out
