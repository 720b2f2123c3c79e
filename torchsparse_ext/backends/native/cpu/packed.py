"""Runs a packed weight on the `cpu_kernels` that its layout names, or on its own `linear`."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ....formats import Encoding, GridParams, KernelLayout, Matrix, parse_layout
from ...reference.fake_quantize import round_tokens
from .. import extension
from ..extension import DTYPE_CODES, call_kernel, dtype_code
from .outputs import empty, on_huge_pages
from .quantization import native_grid, round_groups

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # takes the buffer, x and the bias
OptionalGrid = GridParams | None


def native_encoding(e: Encoding) -> Any:
    zero, dtype = -1 if e.zero_code is None else e.zero_code, dtype_code(e.dtype)
    sizes = (e.rows, e.cols, e.group_size, e.bits or 0, e.code_bits)
    return extension.module.Encoding(*sizes, zero, dtype)


@lru_cache(maxsize=1024)
def native_layout(key: str) -> Any:
    """Return a layout as the C++ struct that its kernels take."""
    layout = parse_layout(key)
    struct = getattr(extension.module, layout.cpu_kernels["struct"])
    return struct(native_encoding(layout.encoding), **layout.struct_fields())


def call_on(layout: KernelLayout, kernel: str, *args: Any) -> Any:
    """Call a kernel whose first argument is the layout's struct."""
    return call_kernel(kernel, native_layout(layout.key), *args)


def pack(layout: KernelLayout, matrix: Matrix) -> Tensor:
    return layout.pack_natively(matrix, partial(call_on, layout))


@lru_cache(maxsize=1024)
def product(key: str, input_grid: OptionalGrid, isa: str) -> Product:
    """Return a layout's product as a function of checked tensors. The kernel is found once."""
    layout, kernels = parse_layout(key), extension.builds()[isa]
    rows, cols = layout.encoding.rows, layout.encoding.cols
    if input_grid is not None and "integer_linear" in layout.cpu_kernels:
        in_integers = getattr(kernels, layout.cpu_kernels["integer_linear"])
        kernel = partial(in_integers, native_layout(key), native_grid(input_grid))
        input_grid = None  # the kernel quantizes x itself
    else:
        kernel = partial(getattr(kernels, layout.cpu_kernels["linear"]), native_layout(key))

    # This is every inference call's path, so it does not pay for the loop in `call_kernel`.
    def multiply(data: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        x = x.contiguous() if input_grid is None else round_groups(x, cols, input_grid, None)
        bias = None if bias is None else bias.contiguous()
        *batch, _ = x.shape
        y, tokens = x.new_empty(*batch, rows), x.numel() // cols
        if tokens > 1:  # one token's output is never large, and the check is a share of its call
            on_huge_pages(y)
        kernel(
            data.data_ptr(), x.data_ptr(), 0 if bias is None else bias.data_ptr(),
            DTYPE_CODES[x.dtype], tokens, y.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
        return y

    return multiply


def linear(
    layout: KernelLayout, data: Tensor, x: Tensor, bias: Tensor | None, grid: OptionalGrid = None
) -> Tensor:
    """Multiply by a packed weight. With a `grid`, each token of x is quantized first."""
    if layout.linear:  # it may run on any device, and without the extension
        return layout.linear(data, round_tokens(x, grid) if grid else x, bias).contiguous()
    return product(layout.key, grid, extension.chosen_isa())(data, x, bias)


def lookup(layout: KernelLayout, data: Tensor, indices: Tensor) -> Tensor:
    out = empty(data, (len(indices), layout.encoding.cols), layout.encoding.dtype)
    call_on(layout, layout.cpu_kernels["lookup"], data, indices.contiguous(), len(indices), out)
    return out
