"""A compressed weight in the layout that its device runs fastest."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends
from ..backends.native.extension import has_byte_products
from ..formats import Encoding, Matrix, choose_layout, dtype_name, parse_layout
from ..formats.stored import from_stored, to_stored
from ._checks import ANY_FLOAT
from ._packed_lookup import decode


class PackedWeight(nn.Module):
    """Owns one buffer, `data`, and the key of its `layout`. Tied layers share one instance.

    It is a module so that `.to()` reaches it. The buffer is never saved or pickled: a layout
    belongs to one release and one kind of device. Only an exported program keeps it.
    """

    data: Tensor

    def __init__(self, matrix: Matrix, rounds_input: bool = False) -> None:
        super().__init__()
        self.rounds_input = rounds_input  # then dense codes stay the faster layout for longer
        self.assign(matrix)

    def assign(self, matrix: Matrix) -> None:
        device, dtype = matrix.values.device, matrix.encoding.dtype
        nonzeros = matrix.count_nonzero()
        if dtype is torch.float64:  # only by conversion, so float32 holds every value
            matrix = matrix.convert(torch.float32, device)
        layout = choose_layout(matrix, nonzeros, self.rounds_input, has_byte_products())
        with torch.inference_mode(False):
            data = backends.run(f"{layout.name}.pack", device, layout, matrix)
        self.register_buffer("data", data, persistent=False)
        self.layout, self.dtype, self.nonzeros = layout.key, dtype, nonzeros
        self.shape = (layout.encoding.rows, layout.encoding.cols)

    @property
    def encoding(self) -> Encoding:
        return parse_layout(self.layout).encoding

    def matrix(self) -> Matrix:
        return parse_layout(self.layout).unpack(self.data)

    def decode(self) -> Tensor:
        return decode(self.data, self.layout, self.shape[0]).to(self.dtype)

    def kernel(self, op: str) -> str:
        """The backend and layout that would run `op` ("linear" or "lookup") now."""
        name = parse_layout(self.layout).name
        if op == "linear" and self.dtype is torch.float64:
            return f"reference {name}"
        return f"{backends.backend_for(f'{name}.{op}', self.data.device)} {name}"

    def extra_repr(self) -> str:
        return f"{parse_layout(self.layout).name}, nbytes={self.data.nbytes}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedWeight":
        target = fn(self.data.new_empty(0, dtype=self.dtype))
        if target.dtype not in ANY_FLOAT:
            raise TypeError(
                f"A packed layer cannot be converted to {dtype_name(target.dtype)}; choose from "
                f"{', '.join(map(dtype_name, ANY_FLOAT))}. torch has converted the modules before "
                "it already, so load the model again."
            )
        moves = target.device.type != self.data.device.type and not target.is_meta
        if moves or target.dtype != self.dtype:
            self.assign(self.matrix().convert(target.dtype, target.device))
        else:
            self.data = self.data.to(target.device)
            if target.is_cpu and target.is_shared():
                self.data.share_memory_()
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        twin = memo[id(self)] = PackedWeight.__new__(PackedWeight)
        nn.Module.__init__(twin)
        twin.register_buffer("data", self.data.clone(), persistent=False)
        for name in ("layout", "dtype", "nonzeros", "shape", "rounds_input", "training"):
            setattr(twin, name, getattr(self, name))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (
            vars(self.encoding),
            to_stored(self.matrix()),
            self.training,
            self.rounds_input,
            self.dtype,
        )


def _unpickle(
    encoding: dict[str, Any],
    parts: dict[str, Tensor],
    training: bool,
    rounds_input: bool,
    dtype: torch.dtype,
) -> PackedWeight:
    weight = PackedWeight(from_stored(Encoding(**encoding), parts), rounds_input)
    return weight.to(dtype).train(training)
