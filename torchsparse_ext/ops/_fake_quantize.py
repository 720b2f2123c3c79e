"""Group quantization on the default grid: to rounded floats for training, or to integer codes."""

from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..formats import MAX_SIDE, Encoding, GridParams, Matrix
from ._apply_mask import apply_mask, define_masking
from ._checks import KERNEL_DTYPES, check_companion, check_dtype, check_tensors, whole_number
from ._library import as_rows, needs_torch_ops


def fake_quantize(
    x: Tensor,
    bits: int,
    group_size: int | None,
    *,
    symmetric: bool = True,
    mask: Tensor | None = None,
) -> Tensor:
    """Round `x` to `bits` in groups along its last dimension, with a straight-through gradient.

    The last group of a row may be short; `group_size=None` is one group a row. Where `mask` is
    false the result and the gradient are zero, and the value plays no part in its group's range.
    """
    check_tensors("fake_quantize", x=x)
    bits = whole_number("fake_quantize", "bits", bits)
    if group_size is not None:
        group_size = whole_number("fake_quantize", "group_size", group_size)
    check_grid("fake_quantize", bits, group_size, symmetric)
    return _call(_op, x, bits, group_size, symmetric, mask)


def scheduled_fake_quantize(
    x: Tensor, bits: Tensor, group_size: int | None, symmetric: bool, mask: Tensor | None
) -> Tensor:
    """Fake-quantize with the bit width in a tensor, so that a schedule causes no recompilation.

    A bit width of 0 only applies the mask.
    """
    return _call(_scheduled_op, x, bits, group_size, symmetric, mask)


def _call(
    op: Any, x: Tensor, bits: Any, group_size: int | None, symmetric: bool, mask: Tensor | None
) -> Tensor:
    if not needs_torch_ops():
        return op(x, bits, group_size, symmetric, mask)
    kept = apply_mask(x, mask)
    return op(x.detach(), bits, group_size, symmetric, mask) + (kept - kept.detach())


def quantize(
    x: Tensor, bits: int, group_size: int | None, symmetric: bool, mask: Tensor | None
) -> Matrix:
    """Return the codes and scales that decode to `fake_quantize(x)`, for a finite matrix `x`."""
    check_grid("quantize", bits, group_size, symmetric)
    _check(x, group_size, mask)
    rows, cols = x.shape
    encoding = Encoding(rows, cols, x.dtype, bits, min(group_size or cols, cols), symmetric)
    return backends.run("quantize", x.device, x.detach(), encoding, mask)


def check_grid(where: str, bits: Any, group_size: Any, symmetric: Any) -> None:
    if type(bits) is not int or not 1 <= bits <= 8:
        raise ValueError(f"{where}: bits must be a whole number from 1 to 8, found {bits!r}.")
    if not isinstance(symmetric, bool):
        raise ValueError(f"{where}: symmetric must be True or False, found {symmetric!r}.")
    if bits == 1 and not symmetric:
        raise ValueError(f"{where}: an asymmetric grid needs 2 bits or more; use symmetric=True.")
    if group_size is not None and (type(group_size) is not int or group_size < 1):
        raise ValueError(
            f"{where}: group_size must be a positive whole number, or None for one group a row, "
            f"found {group_size!r}."
        )
    if group_size is not None and group_size > MAX_SIDE:
        raise ValueError(f"{where}: group_size is past {MAX_SIDE:,}; use None for one group a row.")


def check_grid_params(where: str, grid: GridParams) -> None:
    bits, symmetric, scale, zero_point = grid
    check_grid(where, bits, None, symmetric)
    if scale and not (scale > 0 and bits > 1 and 0 <= zero_point < 1 << bits):
        raise ValueError(f"{where}: {grid} is not a fixed range on the default grid.")


def _check(x: Tensor, group_size: int | None, mask: Tensor | None) -> None:
    check_dtype("fake_quantize", "x", x, KERNEL_DTYPES)
    check_companion("fake_quantize", "mask", mask, torch.bool, x.shape, x)
    if group_size is not None and group_size < 1:
        raise ValueError(f"fake_quantize: group_size must be positive, found {group_size}.")


def _fake(
    x: Tensor, bits: int | Tensor, group_size: int | None, symmetric: bool, mask: Tensor | None
) -> Tensor:
    _check(x, group_size, mask)
    return x.new_empty(x.shape)


def _compute(
    x: Tensor, bits: int | Tensor, group_size: int | None, symmetric: bool, mask: Tensor | None
) -> Tensor:
    _check(x, group_size, mask)
    if isinstance(bits, Tensor):
        check_companion("fake_quantize", "bits", bits, torch.int64, (), x)
    if x.is_cpu and (bit_width := int(bits)):  # reading it from a GPU would stall the device
        check_grid("fake_quantize", bit_width, group_size, symmetric)
    if x.numel() == 0:
        return x.new_empty(x.shape)
    rows = as_rows(torch.atleast_1d(x))
    size = min(group_size or rows.shape[1], rows.shape[1])
    if size > MAX_SIDE:
        raise ValueError(
            f"fake_quantize: a group may have {MAX_SIDE:,} values, found {size:,}; "
            "pass a smaller group_size."
        )
    kept = None if mask is None else mask.reshape(rows.shape)
    return backends.run("fake_quantize", x.device, rows, bits, size, symmetric, kept).view(x.shape)


_SCHEMA = "{}(Tensor x, {} bits, int? group_size, bool symmetric, Tensor? mask) -> Tensor"
_op = define_masking(_SCHEMA.format("fake_quantize", "int"), _compute, _fake)
_scheduled_op = define_masking(_SCHEMA.format("scheduled_fake_quantize", "Tensor"), _compute, _fake)
