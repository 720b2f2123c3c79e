"""Describes a packed weight to the kernels that take a whole layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ....formats import BUILT_IN_LAYOUTS, GridParams, Plain, parse_layout
from .. import extension
from .fast_path import is_plain_inference
from .packed import native_encoding, native_layout
from .quantization import native_grid

FLOAT_INPUT = GridParams(0, True)


def kernel_grid(inputs: Any) -> GridParams | None:
    """Return a packed layer's input grid as these kernels take it, or None if they cannot."""
    grid = FLOAT_INPUT if inputs is None else inputs.params
    is_ternary = grid is not None and grid.bits == 2 and grid.symmetric and not grid.scale
    return None if is_ternary else grid


def is_readable(packed: Any) -> bool:
    is_built_in = type(parse_layout(packed.layout)) in BUILT_IN_LAYOUTS
    return is_built_in and packed._buffers["row_factors"] is None


def layout_struct(packed: Any) -> Any:
    layout = parse_layout(packed.layout)
    is_plain = isinstance(layout, Plain)
    return native_encoding(layout.encoding) if is_plain else native_layout(layout.key)


def takes_vector(vector: Any, size: int) -> bool:
    """Return whether a kernel can read an optional parameter of `size` entries where it lies."""
    return vector is None or (
        type(vector) in (Tensor, nn.Parameter)
        and vector.is_cpu
        and vector.shape == (size,)
        and vector.is_contiguous()
        and vector.dtype in extension.DTYPE_CODES
        and not (vector.requires_grad and torch.is_grad_enabled())
    )


def native_vector(vector: Tensor | None) -> Any:
    if vector is None:
        return extension.module.Vector(0, 0)
    return extension.module.Vector(vector.data_ptr(), extension.DTYPE_CODES[vector.dtype])


def native_layer(packed: Any, inputs: Any, x: Tensor, bias: Tensor | None = None) -> Any:
    """Return the layer's struct, or None if this call cannot go straight to such a kernel."""
    if not is_plain_inference(x):
        return None
    data, grid, rows = packed._buffers["data"], kernel_grid(inputs), packed.shape[0]
    is_fit = type(data) is Tensor and data.is_cpu and is_readable(packed)
    has_dtype = x.dtype is packed.dtype and x.dtype in extension.DTYPE_CODES
    if grid is None or not (is_fit and has_dtype and takes_vector(bias, rows)):
        return None
    vectors = native_vector(bias), native_vector(None)
    return extension.module.Layer(
        layout_struct(packed), data.data_ptr(), 0, rows, native_grid(grid), *vectors
    )
