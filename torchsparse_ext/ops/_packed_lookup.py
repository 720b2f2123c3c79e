"""Decodes rows of a packed weight."""

import torch
from torch import Tensor

from .. import backends
from ..formats import KernelLayout, parse_layout
from ._checks import check_device, check_dtype
from ._library import define


def decode(data: Tensor, layout: str, rows: int) -> Tensor:
    """Decode the whole packed weight into a new dense tensor."""
    return packed_lookup(torch.arange(rows, device=data.device), data, layout)


def check_buffer(op: str, data: Tensor, layout: KernelLayout, x: Tensor) -> None:
    """Raise unless `data` has the device, dtype and size of a packed weight in `layout`.

    Its contents are trusted: only `PackedWeight` makes such a buffer, and no checkpoint has one.
    """
    check_device(op, "the packed weight", data, x)
    is_bytes = data.dtype == torch.uint8 and data.is_contiguous()
    if not is_bytes or data.numel() < layout.offsets["end"]:
        raise ValueError(f"{op}: the buffer does not hold a weight laid out as '{layout.key}'.")


def _fake(indices: Tensor, data: Tensor, layout: str) -> Tensor:
    encoding = parse_layout(layout).encoding
    return data.new_empty(*indices.shape, encoding.cols, dtype=encoding.dtype)


def _compute(indices: Tensor, data: Tensor, key: str) -> Tensor:
    layout = parse_layout(key)
    check_dtype("packed_lookup", "indices", indices, (torch.int64, torch.int32))
    check_buffer("packed_lookup", data, layout, indices)
    flat, rows = indices.flatten().long(), layout.encoding.rows
    if len(flat) == 0:
        return _fake(indices, data, key)
    if flat.is_cuda:  # as F.embedding does, fail on the device rather than wait for it
        torch._assert_async(((flat >= 0) & (flat < rows)).all())
    else:
        lowest, highest = map(int, flat.aminmax())
        if lowest < 0 or highest >= rows:
            found = lowest if lowest < 0 else highest
            raise IndexError(f"packed_lookup: index {found} is outside the weight's {rows} rows.")
    found_rows = backends.run(f"{layout.name}.lookup", data.device, layout, data, flat)
    return found_rows.view(*indices.shape, layout.encoding.cols)


_SCHEMA = "packed_lookup(Tensor indices, Tensor data, str layout) -> Tensor"
packed_lookup = define(_SCHEMA, _compute, _fake)  # `F.embedding` of a packed weight
