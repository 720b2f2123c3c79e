"""Group quantization on the full-range grid: to rounded floats, or to integer codes."""

import torch
from torch import Tensor

from .. import backends
from ..backends.reference import full_range as reference
from ..formats import Matrix
from ._apply_mask import apply_mask, define_masking
from ._checks import KERNEL_DTYPES, check_companion, check_dtype
from ._library import as_rows, needs_torch_ops


def full_range_quantize(
    x: Tensor, bits: int, group_size: int | None, noise: Tensor | None, mask: Tensor | None
) -> Matrix:
    """Return the codes and scales that decode to `full_range_fake_quantize` of a finite matrix."""
    _check(x, mask)
    if noise is not None:
        return reference.full_range_quantize(x.detach(), bits, group_size, mask, noise)
    return backends.run("full_range_quantize", x.device, x.detach(), bits, group_size, mask)


def full_range_fake_quantize(
    x: Tensor, bits: Tensor, group_size: int | None, noise: Tensor | None, mask: Tensor | None
) -> Tensor:
    """Round `x` in groups along its last dimension, with a straight-through gradient.

    A bit width of 0 only applies the mask.
    """
    if not needs_torch_ops():
        return _op(x, bits, group_size, noise, mask)
    kept = apply_mask(x, mask)
    return _op(x.detach(), bits, group_size, noise, mask) + (kept - kept.detach())


def _check(x: Tensor, mask: Tensor | None) -> None:
    check_dtype("fake_quantize", "x", x, KERNEL_DTYPES)
    check_companion("fake_quantize", "mask", mask, torch.bool, x.shape, x)


def _fake(
    x: Tensor, bits: Tensor, group_size: int | None, noise: Tensor | None, mask: Tensor | None
) -> Tensor:
    _check(x, mask)
    return x.new_empty(x.shape)


def _compute(
    x: Tensor, bits: Tensor, group_size: int | None, noise: Tensor | None, mask: Tensor | None
) -> Tensor:
    _check(x, mask)
    if not bits.is_cpu:
        check_companion("fake_quantize", "bits", bits, torch.int64, (), x)
    if x.numel() == 0:
        return x.new_empty(x.shape)
    noise, mask = (t if t is None else as_rows(t) for t in (noise, mask))
    arguments = as_rows(x.detach()), int(bits) if bits.is_cpu else bits, group_size, mask
    if noise is not None:
        return reference.full_range_fake_quantize(*arguments, noise).view(x.shape)
    return backends.run("full_range_fake_quantize", x.device, *arguments).view(x.shape)


_op = define_masking(
    "full_range_fake_quantize(Tensor x, Tensor bits, int? group_size, Tensor? noise, "
    "Tensor? mask) -> Tensor",
    _compute,
    _fake,
)
