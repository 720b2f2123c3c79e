"""A compressed weight as files and state dicts hold it. docs/file-format.md is its specification.

Unlike the kernel layouts this is frozen: whatever a release has written must stay readable.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .bits import ceil_div, count_bits, pack_bits, unpack_bits
from .matrix import Encoding, Matrix

PARTS = ("bitmask", "values", "codes", "scales", "zero_points", "row_factors")


def uses_bitmask(e: Encoding, nonzeros: int) -> bool:
    """Return whether to leave zeros out: if that saves more than a bitmask costs, or at 1 bit."""
    zeros, bits = e.rows * e.cols - nonzeros, e.bits or 8 * e.dtype.itemsize
    return zeros > 0 if e.bits == 1 else zeros * bits > e.rows * ceil_div(e.cols, 8) * 8


def to_stored(matrix: Matrix) -> dict[str, Tensor]:
    """Return the tensors to store, with a bitmask or without, whichever is smaller."""
    e = matrix.encoding
    matrix = matrix.sparse() if uses_bitmask(e, matrix.count_nonzero()) else matrix.dense()

    optional = {"bitmask": matrix.bitmask, "row_factors": matrix.row_factors}
    parts = {name: tensor for name, tensor in optional.items() if tensor is not None}
    values = matrix.values.flatten()
    if e.bits is None:
        return parts | {"values": values.clone()}
    assert matrix.scales is not None
    codes = values >> 1 if e.bits == 1 else values  # -1 and +1 are the ternary codes 1 and 3
    parts |= {"codes": pack_bits(codes, e.bits), "scales": matrix.scales.clone()}
    if matrix.zero_points is not None:
        parts["zero_points"] = pack_bits(matrix.zero_points.flatten(), e.bits)
    return parts


def from_stored(encoding: Encoding, parts: Mapping[str, Tensor]) -> Matrix:
    """Read stored tensors, checking every size so that the result is safe for native code."""
    e, unread = encoding, dict(parts)

    def take(name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        if name not in unread:
            raise ValueError(f"its tensor '{name}' is missing")
        tensor = unread.pop(name)
        if tensor.dtype != dtype or tensor.shape != shape:
            raise ValueError(
                f"its tensor '{name}' should be {dtype} {list(shape)}, "
                f"found {tensor.dtype} {list(tensor.shape)}"
            )
        if dtype.is_floating_point and not tensor.isfinite().all():
            raise ValueError(f"its tensor '{name}' holds NaN or infinity")
        return tensor.contiguous()

    def take_numbers(name: str, bits: int, count: int) -> Tensor:
        return unpack_bits(take(name, torch.uint8, ceil_div(count * bits, 8)), bits, count)

    bitmask, shape = None, [e.rows, e.cols]
    if "bitmask" in unread:
        bitmask = take("bitmask", torch.uint8, e.rows, ceil_div(e.cols, 8))
        if e.cols % 8 and (bitmask[:, -1] >> e.cols % 8).any():
            raise ValueError(f"its bitmask marks columns beyond the last of {e.cols}")
        shape = [count_bits(bitmask)]
    count = torch.Size(shape).numel()

    if e.bits is None:
        matrix = Matrix(e, take("values", e.dtype, count).view(shape), bitmask=bitmask)
    else:
        codes = take_numbers("codes", e.bits, count).view(shape)
        codes = 2 * codes + 1 if e.bits == 1 else codes
        matrix = Matrix(e, codes, take("scales", torch.bfloat16, e.rows, e.groups), None, bitmask)
        if not e.symmetric:
            zero_points = take_numbers("zero_points", e.bits, e.rows * e.groups)
            matrix = replace(matrix, zero_points=zero_points.view(e.rows, e.groups))
    if "row_factors" in unread:
        matrix = replace(matrix, row_factors=take("row_factors", torch.float32, e.rows).clone())
    if unread:
        raise ValueError(f"its encoding has no use for the tensor '{next(iter(unread))}'")
    return matrix
