"""What the formats share: a model's packed weights, and changes to their codes that keep values."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from ..formats import Encoding, Matrix, dtype_name
from ..model.ties import find_ties
from ..nn import PackedLayer
from ..nn.sparse import SparseLayer
from ..utils.errors import and_more, located

Choice = TypeVar("Choice")


@dataclass(frozen=True, eq=False)
class Weight:
    """A packed weight, and the layers that share it under each of their names."""

    layers: dict[str, PackedLayer]

    @property
    def name(self) -> str:
        return next(iter(self.layers))

    @property
    def layer(self) -> PackedLayer:
        return self.layers[self.name]

    @property
    def encoding(self) -> Encoding:
        return self.layer.packed_weight.encoding

    def matrix(self) -> Matrix:
        """Return the codes on the CPU, with one for every pruned weight too."""
        matrix = self.layer.packed_weight.matrix()
        return matrix.convert(matrix.encoding.dtype, torch.device("cpu")).dense()

    def floats(self, rows: Tensor | None = None) -> Tensor:
        """Return the decoded matrix, or those rows of it, on the CPU and in the model's dtype."""
        packed = self.layer.packed_weight
        return (
            packed.decode() if rows is None else packed.lookup(rows.to(packed.data.device))
        ).cpu()


def packed_weights(model: nn.Module) -> list[Weight]:
    """Return the model's packed weights, or raise if no format could hold the model."""
    for name, module in model.named_modules():
        if isinstance(module, SparseLayer):
            raise ValueError(f"{name or 'the model'}: it is still in training; call pack() first.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta:
            raise ValueError(f"{name}: it is on the meta device; load the whole model first.")
    ties = [tie for tie in find_ties(model) if isinstance(tie.layers[0], PackedLayer)]
    if not ties:
        raise ValueError(
            f"This {type(model).__name__} has no packed layer; call compress() and pack() first."
        )
    weights = [Weight(cast(dict[str, PackedLayer], tie.members)) for tie in ties]
    choose_for_each(weights, _check_common)
    return weights


def _check_common(weight: Weight) -> None:
    packed = weight.layer.packed_weight
    if packed.dtype is torch.float64:
        raise ValueError("no format holds a packed layer in float64; call .float() on the model")
    if packed.row_factors is not None:
        raise ValueError(
            "it has a float32 factor for each row, from DeepSpeed's grid or from scaling it after "
            "pack(), which no format holds; unpack() the model, and compress it with "
            "Quantize(..., bits=4, group_size=32, grid='full_range')"
        )


def choose_for_each(
    weights: Iterable[Weight], choose: Callable[[Weight], Choice]
) -> dict[Weight, Choice]:
    """Map each weight to `choose` of it. If that refuses any, name the first and count the rest."""
    choices, refusals = {}, []
    for weight in weights:
        try:
            choices[weight] = choose(weight)
        except ValueError as error:
            refusals.append((weight.name or "the model", error))
    if refusals:
        with located(refusals[0][0] + and_more(refusals)):
            raise refusals[0][1]
    return choices


def code_bits(e: Encoding) -> int:
    """Return the bits that a code takes once zero has one too: binary weights need 2."""
    return max(cast(int, e.bits), 2 if e.symmetric else 1)


def level_bits(e: Encoding) -> int:
    """Return the bits of a symmetric type that holds every code minus its zero point."""
    return code_bits(e) + (not e.symmetric)


def splits_into(e: Encoding, size: int) -> bool:
    """Return whether each run of `size` columns lies within one group."""
    return e.groups == 1 or e.group_size % size == 0


def recode(matrix: Matrix, target: Encoding) -> Matrix:
    """Return the same weights with wider codes or smaller groups. Nothing is rounded."""
    e, bits = matrix.encoding, cast(int, target.bits)
    assert matrix.scales is not None and splits_into(e, target.group_size)
    assert bits >= (level_bits(e) if target.symmetric else code_bits(e))
    source = torch.arange(target.groups) * target.group_size // e.group_size
    scales = matrix.scales[:, source]
    if target.symmetric:  # uint8 wraps around, and the result is in range
        return Matrix(target, matrix.values + (2 ** (bits - 1) - matrix.zero_values()), scales)
    zero_points = matrix.zero_values() if e.symmetric else cast(Tensor, matrix.zero_points)
    return Matrix(target, matrix.values, scales, zero_points.expand(e.rows, e.groups)[:, source])


def take_rows(matrix: Matrix, rows: Tensor) -> Matrix:
    """Return those rows of a dense matrix, in the order given."""
    parts = (matrix.scales, matrix.zero_points)
    scales, zero_points = (None if part is None else part[rows] for part in parts)
    encoding = replace(matrix.encoding, rows=len(rows))
    return Matrix(encoding, matrix.values[rows], scales, zero_points)


def scales_as(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Return the scales in `dtype`, or raise if that would change a weight."""
    assert matrix.scales is not None
    scales = matrix.scales.to(dtype)
    if (is_changed := scales.float() != matrix.scales.float()).any():
        is_used = matrix.values != matrix.zero_values()  # a group of zeros may have any scale
        if len(rows := (matrix.per_column(is_changed) & is_used).any(1).nonzero()):
            row = int(rows[0])
            raise ValueError(
                f"the format has {dtype_name(dtype)} scales, which cannot hold the scale "
                f"{float(matrix.scales[row][is_changed[row]][0]):.3g} of its row {row}; use "
                f"Quantize(..., bits={max(cast(int, matrix.encoding.bits), 2)}, group_size=32, "
                "grid='full_range'), whose scales it holds"
            )
    return scales.masked_fill(is_changed, 0)
