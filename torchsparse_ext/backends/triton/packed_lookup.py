"""out[i] = weight[indices[i]], decoded from panels exactly as the reference decodes it.

One program owns ROWS rows by WORDS words. A product with many tokens decodes all rows this way
for cuBLAS, and 16 consecutive rows then read whole cache lines of one panel.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import Panels
from ...formats.bits import ceil_div
from .floats import saturate, widen
from .launch import KEPT_PLANS, Launch
from .panels import HEIGHT, buffer_offsets, row_start, split_buffer

ROWS, WORDS = 16, 32


@triton.jit(do_not_specialize=["count", "rows"])
def _packed_lookup(
    data_ptr: tl.tensor,
    indices_ptr: tl.tensor,  # or None, for every row in order
    out_ptr: tl.tensor,
    scales_at: tl.tensor,
    zero_points_at: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    groups: tl.tensor,
    row_words: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    CODE_BITS: tl.constexpr,
    ZERO_CODE: tl.constexpr,  # None where each group has its own
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    CODES: tl.constexpr = 32 // CODE_BITS
    GROUP_WORDS: tl.constexpr = (GROUP_SIZE + CODES - 1) // CODES
    words_ptr, scales_ptr, zero_points_ptr = split_buffer(data_ptr, scales_at, zero_points_at)

    across = (row_words + WORDS - 1) // WORDS
    i = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    word = tl.program_id(0) % across * WORDS + tl.arange(0, WORDS)[None, :, None]
    place = tl.arange(0, CODES)[None, None, :]
    row = i if indices_ptr is None else tl.load(indices_ptr + i, i < count, 0)
    # The op's check of the indices fails later, on the device; until then they must do no harm.
    inside = (i < count) & (row >= 0) & (row < rows) & (word < row_words)

    group = word // GROUP_WORDS
    group_at = row_start(row, groups) + group * HEIGHT
    words = tl.load(words_ptr + row_start(row, row_words) + word * HEIGHT, inside, 0)
    scale = widen(tl.load(scales_ptr + group_at, inside, 0.0))
    zero = tl.load(zero_points_ptr + group_at, inside, 0) if ZERO_CODE is None else ZERO_CODE
    codes = (words >> (place * CODE_BITS).to(tl.uint32) & (1 << CODE_BITS) - 1).to(tl.int32)
    values = saturate((codes - zero).to(tl.float32) * scale, out_ptr.dtype.element_ty)

    if GROUP_SIZE % CODES == 0:  # no spare codes; in this form the compiler emits wide stores
        column = word * CODES + place
        in_group = column < cols
    else:
        within = word % GROUP_WORDS * CODES + place
        column = group * GROUP_SIZE + within
        in_group = (within < GROUP_SIZE) & (column < cols)
    tl.store(out_ptr + i * cols + column, values, (i < count) & in_group)


@lru_cache(KEPT_PLANS)
def _plan(layout: Panels, count: int, has_indices: bool, device: torch.device) -> Launch:
    e, programs = layout.encoding, ceil_div(count, ROWS) * ceil_div(layout.row_words, WORDS)
    return Launch(
        _packed_lookup, (programs,), device, *buffer_offsets(layout),
        count, e.rows, e.cols, e.groups, layout.row_words,
        e.group_size, e.code_bits, e.zero_code, ROWS, WORDS,
    )  # fmt: skip


def packed_lookup(layout: Panels, data: Tensor, indices: Tensor | None) -> Tensor:
    e = layout.encoding
    count, indices = (e.rows, None) if indices is None else (len(indices), indices.contiguous())
    out = data.new_empty(count, e.cols, dtype=e.dtype)
    _plan(layout, count, indices is not None, data.device)(data, indices, out)
    return out
