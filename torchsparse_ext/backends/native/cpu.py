"""The CPU kernels. Every tensor whose address crosses is contiguous and held in a local."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import Encoding, Layout, Matrix, Panels, Slices, parse_layout
from . import extension
from .extension import address, contiguous, cpu_kernels, dtype_code

# glibc maps anything this large afresh on every allocation, so each of its pages faults.
_HUGE_PAGES_FROM = 32 << 20


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    out = like.new_empty(shape, dtype=dtype)
    if out.nbytes >= _HUGE_PAGES_FROM:
        extension.module.advise_huge_pages(out.data_ptr(), out.nbytes)
    return out


def topk_mask(scores: Tensor, k: int, absolute: bool, prefer: Tensor | None) -> Tensor:
    dtype, scores, prefer = dtype_code(scores.dtype), scores.contiguous(), contiguous(prefer)
    mask = _empty(scores, scores.shape, torch.bool)
    cpu_kernels().topk_mask(
        address(scores), dtype, *scores.shape, k, absolute, address(prefer), address(mask),
        torch.get_num_threads(),
    )  # fmt: skip
    return mask


def apply_mask(x: Tensor, mask: Tensor, out: Tensor | None = None) -> Tensor:
    dtype_code(x.dtype)
    x, mask = x.contiguous(), mask.contiguous()
    out = _empty(x, x.shape) if out is None else out
    cpu_kernels().apply_mask(
        address(x), x.itemsize, address(mask), x.numel(), address(out), torch.get_num_threads()
    )
    return out


def masked_matmul(x: Tensor, weight: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
    if weight.T.is_contiguous():  # mask it as it lies, and leave the transposition to BLAS
        return F.linear(x, apply_mask(weight.T, mask.T).T, bias)
    return F.linear(x, apply_mask(weight, mask), bias)


def masked_outer(grad: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    dtype_code(x.dtype)
    product = torch.mm(grad.T, x, out=_empty(x, mask.shape))
    return apply_mask(product, mask, out=product)


def fake_quantize(
    x: Tensor, bits: int | Tensor, group_size: int, symmetric: bool, mask: Tensor | None
) -> Tensor:
    if not (bits := int(bits)):
        return _empty(x, x.shape).copy_(x) if mask is None else apply_mask(x, mask)
    x, mask, out = x.contiguous(), contiguous(mask), _empty(x, x.shape)
    cpu_kernels().fake_quantize(
        address(x), dtype_code(x.dtype), address(mask), *x.shape, bits, group_size, symmetric,
        address(out), torch.get_num_threads(),
    )  # fmt: skip
    return out


def quantize(x: Tensor, encoding: Encoding, mask: Tensor | None) -> Matrix:
    e, x, mask = encoding, x.contiguous(), contiguous(mask)
    codes = _empty(x, x.shape, torch.uint8)
    scales = x.new_empty(e.rows, e.groups, dtype=torch.bfloat16)
    zero_points = None if e.symmetric else codes.new_empty(e.rows, e.groups)
    cpu_kernels().quantize(
        address(x), dtype_code(x.dtype), address(mask), *x.shape, e.bits, e.group_size, e.symmetric,
        address(codes), address(scales), address(zero_points), torch.get_num_threads(),
    )  # fmt: skip
    return Matrix(e, codes, scales, zero_points)


@lru_cache(maxsize=1024)
def _geometry(key: str) -> Any:
    """A layout as the struct that the kernels take."""
    layout, native = parse_layout(key), extension.module
    e, offsets = layout.encoding, dict(layout.offsets)
    zero_code = -1 if e.zero_code is None else e.zero_code
    encoding = native.Encoding(
        e.rows, e.cols, e.group_size, e.code_bits, zero_code, dtype_code(e.dtype)
    )
    end = offsets.pop("end")
    if isinstance(layout, Slices):
        sizes = (layout.panels, layout.panel_rows, layout.tiles, layout.tile_groups)
        return native.Slices(encoding, *sizes, columns=end, **offsets)
    assert isinstance(layout, Panels)
    sizes = (layout.panels, e.groups, layout.group_words, layout.row_words)
    return native.Panels(encoding, *sizes, **offsets)


def pack_slices(layout: Slices, matrix: Matrix) -> Tensor:
    matrix, geometry, threads = matrix.sparse(), _geometry(layout.key), torch.get_num_threads()
    plan = layout.new_buffer(0, matrix.values.device)
    steps = cpu_kernels().plan_slices(geometry, address(matrix.bitmask), address(plan), threads)
    data = layout.new_buffer(steps, plan.device)
    data[: len(plan)] = plan
    cpu_kernels().fill_slices(
        geometry, address(matrix.bitmask), address(matrix.values), address(matrix.scales),
        address(matrix.zero_points), address(data), threads,
    )  # fmt: skip
    return data


def pack_panels(layout: Panels, matrix: Matrix) -> Tensor:
    matrix = matrix.dense()
    data = matrix.values.new_zeros(layout.offsets["end"])
    cpu_kernels().fill_panels(
        _geometry(layout.key), address(matrix.values), address(matrix.scales),
        address(matrix.zero_points), address(data), torch.get_num_threads(),
    )  # fmt: skip
    return data


def packed_linear(layout: Layout, data: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    x, bias, e = x.contiguous(), contiguous(bias), layout.encoding
    y = _empty(x, (*x.shape[:-1], e.rows))
    getattr(cpu_kernels(), f"{layout.name}_linear")(
        _geometry(layout.key), data.data_ptr(), x.data_ptr(), address(bias), dtype_code(x.dtype),
        x.numel() // e.cols, y.data_ptr(), torch.get_num_threads(),
    )  # fmt: skip
    return y


def packed_lookup(layout: Layout, data: Tensor, indices: Tensor) -> Tensor:
    indices, e = indices.contiguous(), layout.encoding
    out = _empty(data, (len(indices), e.cols), e.dtype)
    getattr(cpu_kernels(), f"{layout.name}_lookup")(
        _geometry(layout.key), address(data), address(indices), len(indices), address(out),
        torch.get_num_threads(),
    )  # fmt: skip
    return out


OPS: dict[str, Callable[..., Any]] = {
    "topk_mask": topk_mask,
    "apply_mask": apply_mask,
    "fake_quantize": fake_quantize,
    "quantize": quantize,
    "masked_matmul": masked_matmul,
    "masked_outer": masked_outer,
    "slices.pack": pack_slices,
    "slices.linear": packed_linear,
    "slices.lookup": packed_lookup,
    "panels.pack": pack_panels,
    "panels.linear": packed_linear,
    "panels.lookup": packed_lookup,
}
