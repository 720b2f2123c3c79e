"""A compressed weight, held in the kernel layout that is fastest on its device."""

import io
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends
from ..backends.native.cpu.fast_path import try_lookup
from ..backends.native.extension import has_byte_products
from ..formats import Encoding, Matrix, choose_layout, dtype_name, parse_layout
from ..formats.layouts.base import ALIGNMENT
from ..formats.matrix import scale_rows
from ..formats.stored import from_stored, to_stored
from ..utils.paging import paged
from ._checks import ANY_FLOAT
from ._packed_lookup import packed_lookup


class PackedWeight(nn.Module):
    """Holds a weight in the buffer `data`, laid out as the key `layout` says. Tied layers share it.

    It is a module so that `.to()` reaches it. The buffer is never saved or pickled, as a layout
    belongs to one release and one kind of device; only an exported program keeps it. Kernels do not
    apply `row_factors`, so those are held beside the buffer.
    """

    data: Tensor
    row_factors: Tensor | None

    def __init__(self, matrix: Matrix, rounds_input: bool = False) -> None:
        super().__init__()
        self.rounds_input = rounds_input  # integer kernels favour a dense layout
        self.assign(matrix)

    def assign(self, matrix: Matrix) -> None:
        device, dtype = matrix.values.device, matrix.encoding.dtype
        self.register_buffer("row_factors", matrix.row_factors, persistent=False)
        matrix, nonzeros = replace(matrix, row_factors=None), matrix.count_nonzero()
        if dtype is torch.float64:  # it was cast up from a narrower dtype, so float32 loses nothing
            matrix = matrix.convert(torch.float32, device)
        layout = choose_layout(matrix, nonzeros, self.rounds_input, has_byte_products())
        with torch.inference_mode(False):
            data = backends.run(f"{layout.name}.pack", device, layout, matrix)
        self.register_buffer("data", paged(data), persistent=False)
        self.layout, self.dtype, self.nonzeros = layout.key, dtype, nonzeros
        self.shape = (layout.encoding.rows, layout.encoding.cols)

    @property
    def encoding(self) -> Encoding:
        return parse_layout(self.layout).encoding

    def check_has_values(self) -> None:
        if self.data.is_meta:
            raise ValueError(
                "its packed weight is on the meta device, so it has no values; call "
                "load_state_dict(state, assign=True) first"
            )

    def matrix(self) -> Matrix:
        self.check_has_values()
        return replace(parse_layout(self.layout).unpack(self.data), row_factors=self.row_factors)

    def decode(self) -> Tensor:
        return self.lookup(torch.arange(self.shape[0], device=self.data.device))

    def lookup(self, indices: Tensor) -> Tensor:
        """Decode the rows at `indices`, as `F.embedding` would look them up."""
        if (rows := try_lookup(self.layout, self.data, indices)) is None:
            rows = packed_lookup(indices, self.data, self.layout)
        rows = rows.to(self.dtype)
        return rows if self.row_factors is None else scale_rows(rows, self.row_factors[indices])

    def kernel(self, op: str) -> str:
        """Name the backend and layout that would run `op` ("linear" or "lookup") now."""
        name = parse_layout(self.layout).name
        if op == "linear" and self.dtype is torch.float64:
            return f"reference {name}"
        return f"{backends.backend_for(f'{name}.{op}', self.data.device)} {name}"

    def extra_repr(self) -> str:
        return f"{parse_layout(self.layout).name}, nbytes={self.data.nbytes}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedWeight":
        target = fn(self.data.new_zeros(1, dtype=self.dtype))
        if target.dtype not in ANY_FLOAT:
            raise TypeError(
                f"A packed layer cannot be converted to {dtype_name(target.dtype)}; choose from "
                f"{', '.join(map(dtype_name, ANY_FLOAT))}. torch has converted the modules before "
                "it already, so load the model again."
            )
        if target.is_meta:
            self.dtype = target.dtype
            super()._apply(lambda t: t.to("meta"))
        elif self.data.is_meta:  # `to_empty`: a kernel cannot read just any bytes
            self.assign(Matrix.of_zeros(self.encoding).convert(target.dtype, target.device))
        elif target.device.type != self.data.device.type or target.dtype != self.dtype:
            self.assign(self.matrix().convert(target.dtype, target.device))
        else:
            is_shared = target.is_cpu and target.is_shared()
            super()._apply(lambda t: t.share_memory_() if is_shared else t.to(target.device))
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """Align the buffer that `nn.DataParallel` gives a replica: it is a part of a larger one."""
        if name == "data" and type(value) is Tensor and value.storage_offset() % ALIGNMENT:
            value = value.clone()
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        copy = memo[id(self)] = PackedWeight.__new__(PackedWeight)
        vars(copy).update(deepcopy(vars(self), memo))  # `__reduce__` would lay the weight out again
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        encoding, parts = vars(self.encoding), to_stored(self.matrix())
        arguments = (encoding, parts, self.training, self.rounds_input, self.dtype)
        if get_spawning_popen() is None:
            return _unpickle, arguments
        # A tensor would go as a file descriptor, which is closed with it before the process starts.
        torch.save(arguments, buffer := io.BytesIO())
        return _unpickle_bytes, (buffer.getvalue(),)


def _unpickle_bytes(saved: bytes) -> PackedWeight:
    return _unpickle(*torch.load(io.BytesIO(saved), weights_only=True))


def _unpickle(
    encoding: dict[str, Any],
    parts: dict[str, Tensor],
    training: bool,
    rounds_input: bool,
    dtype: torch.dtype,
) -> PackedWeight:
    weight = PackedWeight(from_stored(Encoding(**encoding), parts), rounds_input)
    return weight.to(dtype).train(training)
