"""Tensors for the kernels to fill."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import extension

# glibc may map anything this large afresh, or hand it back on release, so that each page faults.
HUGE_PAGES_FROM = 4 << 20


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return on_huge_pages(like.new_empty(shape, dtype=dtype))


def on_huge_pages(out: Tensor) -> Tensor:
    """`out`, which nothing has written yet."""
    if out.nbytes >= HUGE_PAGES_FROM:
        extension.module.advise_huge_pages(out.data_ptr(), out.nbytes)
    return out
