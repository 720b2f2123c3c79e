"""Allocates the kernels' output tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import extension

# glibc may map an allocation this large afresh each time, so that every page of it faults.
HUGE_PAGES_FROM = 4 << 20


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return on_huge_pages(like.new_empty(shape, dtype=dtype))


def on_huge_pages(out: Tensor) -> Tensor:
    """Ask for huge pages behind a large tensor that nothing has written yet, and return it."""
    if out.nbytes >= HUGE_PAGES_FROM:
        extension.module.advise_huge_pages(out.data_ptr(), out.nbytes)
    return out
