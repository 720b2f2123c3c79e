"""A packed weight as initializers, and the operators that read them.

A weight's codes are stored once, whatever reads them, and packed lowest first. Scales are float32.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import torch
from onnxscript import ir
from torch import Tensor

from ...formats import Encoding, Matrix
from ...formats.bits import ceil_div, pack_bits, pad_last
from ..summary import ExportedLayer
from ..weights import Weight, code_bits, recode, splits_into, take_rows

MICROSOFT = "com.microsoft"
_BLOCK_SIZES = (256, 128, 64, 32, 16)  # larger ones have given wrong results in ONNX Runtime
_INT8_INPUT = 4  # as an accuracy_level


def _for_microsoft(e: Encoding) -> Encoding:
    """Return an encoding for Microsoft's operators that holds `e`, or raise."""
    if not (sizes := [size for size in _BLOCK_SIZES if splits_into(e, size)]):
        raise ValueError(
            f"ONNX Runtime's blocks of 16 or more cannot hold groups of {e.group_size}; use a "
            "multiple of 16, as in Quantize(..., group_size=32)"
        )
    bits = next(bits for bits in (2, 4, 8) if bits >= code_bits(e))
    return _smallest(e, bits, sizes if e.groups == 1 else sizes[:1])


def _for_dequantize(e: Encoding) -> Encoding:
    sizes = [e.group_size, math.gcd(e.group_size, e.cols)]
    return _smallest(e, 4 if code_bits(e) <= 4 else 8, sizes)


def _smallest(e: Encoding, bits: int, sizes: list[int]) -> Encoding:
    """Choose the group size that takes the fewest bytes, once a short last group is padded."""
    size = min(sizes, key=lambda size: ceil_div(e.cols, size) * (size * bits + 32))
    return replace(e, bits=bits, group_size=size)


class Source:
    """How one packed weight goes into the graph, and what that has taken so far."""

    def __init__(self, weight: Weight, is_in_blocks: bool) -> None:
        e, widen = weight.encoding, _for_microsoft if is_in_blocks else _for_dequantize
        self.weight, self.is_in_blocks = weight, is_in_blocks
        self.encoding = widen(e) if e.bits else e
        self.nbytes, self.operators = 0, set[str]()

    @cached_property
    def matrix(self) -> Matrix:
        return recode(self.weight.matrix(), self.encoding)

    def release(self) -> None:
        """Free `matrix`, which takes a byte for each weight."""
        vars(self).pop("matrix", None)

    def record(self) -> ExportedLayer:
        name = " + ".join(sorted(self.operators)) or "not used"
        return ExportedLayer.of(self.weight, name, self.encoding, self.nbytes)


class Stored:
    """The initializers of one weight, or of one expert of a stack, and the nodes that read them."""

    def __init__(self, graph: Any, source: Source, expert: int | None) -> None:
        self.graph, self.source, self.name = graph, source, source.weight.name
        self.rows = torch.arange(source.encoding.rows)
        if expert is not None:
            self.rows = self.rows.view(source.weight.layer.weight_shape[0], -1)[expert]
            self.name += f".{expert}"
        self.encoding = replace(source.encoding, rows=len(self.rows))
        self.width = self.encoding.groups * self.encoding.group_size  # OpenVINO needs whole groups

    def _initializer(self, part: str, tensor: Any) -> Any:
        tensor = ir.Tensor(tensor.contiguous().numpy()) if isinstance(tensor, Tensor) else tensor
        tensor.name = f"{self.name}.weight{part}".lstrip(".")
        value = ir.Value(
            name=tensor.name,
            type=ir.TensorType(tensor.dtype),
            shape=tensor.shape,
            const_value=tensor,
        )
        self.graph.register_initializer(value)
        self.source.nbytes += tensor.nbytes
        return value

    @cached_property
    def _floats(self) -> Any:
        """A weight that was only pruned. It is decoded while the file is written."""
        shape = ir.Shape([self.encoding.rows, self.encoding.cols])

        def decode() -> Any:
            return ir.Tensor(self.source.weight.floats(self.rows).float().numpy())

        return self._initializer("", ir.LazyTensor(decode, ir.DataType.FLOAT, shape))

    @cached_property
    def _blocks(self) -> Any:
        """The codes for Microsoft's operators, as uint8 [rows, blocks, bytes]."""
        e = self.encoding
        codes = pad_last(self._matrix().values, self.width).view(e.rows, e.groups, -1)
        return self._initializer("_codes", pack_bits(codes, cast(int, e.bits)))

    def _block_parameters(self, prefix: str, *shape: int) -> list[Any]:
        """Return the scales and any zero points in `shape`, packed along its last dimension."""
        matrix, bits = self._matrix(), cast(int, self.encoding.bits)
        parts = {"scales": cast(Tensor, matrix.scales).float().reshape(shape)}
        if matrix.zero_points is not None:
            parts["zero_points"] = pack_bits(matrix.zero_points.reshape(shape), bits)
        return [self._initializer(f"{prefix}_{name}", part) for name, part in parts.items()]

    @cached_property
    def _product_inputs(self) -> list[Any]:
        return [self._blocks, *self._block_parameters("", self.encoding.rows, -1)]

    @cached_property
    def _lookup_inputs(self) -> list[Any]:
        """A tied head has the same codes. OpenVINO would not take a Reshape of any of these."""
        return [self._blocks, *self._block_parameters("_lookup", self.encoding.rows, -1, 1)]

    @cached_property
    def _dequantize_inputs(self) -> list[Any]:
        """Signed levels and their scales, or unsigned codes with zero points too."""
        matrix, bits = self._matrix(), cast(int, self.encoding.bits)
        dtype = ir.DataType[f"{'INT' if self.encoding.symmetric else 'UINT'}{bits}"]

        def integers(numbers: Tensor) -> Any:
            if bits == 8:
                return ir.Tensor(numbers.contiguous().numpy().view(dtype.numpy()))
            packed = pack_bits(numbers.flatten(), bits).numpy()
            return ir.PackedTensor(packed, dtype, shape=ir.Shape(numbers.shape))

        sign_bit = self.encoding.symmetric << bits - 1  # flipping it gives two's complement
        parts = {"codes": integers(pad_last(matrix.values ^ sign_bit, self.width))}
        parts["scales"] = cast(Tensor, matrix.scales).float()
        if matrix.zero_points is not None:
            parts["zero_points"] = integers(matrix.zero_points)
        return [self._initializer(f"_{name}", part) for name, part in parts.items()]

    def _matrix(self) -> Matrix:
        return take_rows(self.source.matrix, self.rows)

    def multiply(self, tape: Any, x: Any, int8_input: bool) -> Any:
        self.source.operators.add("MatMulNBits")
        e = self.encoding
        attributes = {"K": e.cols, "N": e.rows, "bits": e.bits, "block_size": e.group_size}
        attributes["accuracy_level"] = _INT8_INPUT if int8_input else 0
        return tape.op("MatMulNBits", [x, *self._product_inputs], attributes, domain=MICROSOFT)

    def look_up(self, tape: Any, indices: Any) -> Any:
        self.source.operators.add("GatherBlockQuantized")
        e, (codes, *others) = self.encoding, self._lookup_inputs
        inputs, width = [codes, indices, *others], _integers(tape, self.width)
        attributes = {"bits": e.bits, "block_size": e.group_size, "quantize_axis": 2}
        blocks = tape.op("GatherBlockQuantized", inputs, attributes, domain=MICROSOFT)
        shape = tape.op("Concat", [tape.op("Shape", [indices]), width], {"axis": 0})
        return self._unpadded(tape, tape.op("Reshape", [blocks, shape], {"allowzero": 1}))

    def _unpadded(self, tape: Any, rows: Any) -> Any:
        if self.width == (cols := self.encoding.cols):
            return rows
        return tape.op("Slice", [rows, *(_integers(tape, n) for n in (0, cols, -1))])

    def decode(self, tape: Any) -> Any:
        e = self.encoding
        if e.bits is None:
            self.source.operators.add("float32")
            return tape.op("Identity", [self._floats])
        if self.source.is_in_blocks:
            limits = [tape.op("Constant", [], {"value_int": n}) for n in (0, e.rows, 1)]
            return self.look_up(tape, tape.op("Range", limits))
        self.source.operators.add("DequantizeLinear")
        attributes = {"axis": 1, "block_size": e.group_size}
        padded = tape.op("DequantizeLinear", self._dequantize_inputs, attributes)
        return self._unpadded(tape, padded)


def _integers(tape: Any, *values: int) -> Any:
    return tape.op("Constant", [], {"value_ints": list(values)})
