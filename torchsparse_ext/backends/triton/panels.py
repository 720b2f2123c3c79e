"""Computes addresses in the layout that formats/layouts/panels.py draws."""

import triton
import triton.language as tl

from ...formats import Panels
from ...formats.layouts import panels

HEIGHT = tl.constexpr(panels.PANEL_HEIGHT)


@triton.jit
def row_start(row: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Return where `row` begins in [panels, length, HEIGHT]. Its items are HEIGHT apart."""
    return (row // HEIGHT).to(tl.int64) * length * HEIGHT + row % HEIGHT


@triton.jit
def split_buffer(data_ptr: tl.tensor, scales_at: tl.tensor, zero_points_at: tl.tensor) -> tl.tuple:
    """Return pointers to the words, the scales and the zero points."""
    words_ptr = data_ptr.to(tl.pointer_type(tl.uint32))
    scales_ptr = (data_ptr + scales_at).to(tl.pointer_type(tl.bfloat16))
    return words_ptr, scales_ptr, data_ptr + zero_points_at


def buffer_offsets(layout: Panels) -> tuple[int, int]:
    """Return `split_buffer`'s offsets. Three views on the host would cost more than a launch."""
    assert layout.offsets["words"] == 0
    return layout.offsets["scales"], layout.offsets["zero_points"]
