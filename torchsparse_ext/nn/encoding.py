"""From a training or plain layer to what its packed form holds."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ..formats import Matrix
from ..ops._packed_weight import PackedWeight
from ..quantization import InputGrid, Submatrix
from ..transform import sparing_integers
from .kind import Kind, kind_of
from .packed_state import Description
from .sparse import SparseLayer

_ALL_KEPT = Submatrix()


class RowFactors(nn.Module):
    """One for each tie. `bits` is float32 seen as int32, which `half()` leaves alone."""

    bits: Tensor | None

    def __init__(self, factors: Tensor | None) -> None:
        super().__init__()
        self.assign(factors)

    def assign(self, factors: Tensor | None) -> None:
        bits = None if factors is None else factors.view(torch.int32)
        self.register_buffer("bits", bits, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RowFactors":
        return super()._apply(sparing_integers(fn), recurse)


class Packed(NamedTuple):
    """All that the layers of a tie share."""

    weight: PackedWeight
    description: Description
    factors: RowFactors


def pack_weight(
    layer: nn.Module, inputs: Iterable[InputGrid | None], kept: Submatrix = _ALL_KEPT
) -> Packed:
    """The effective weight of a training layer, or a plain layer's with whatever zeros it has."""
    if isinstance(layer, SparseLayer):
        (matrix, factors), mask = layer.encode(kept), kept.of(layer.combined_mask())
    else:
        weight = cast(Kind, kind_of(layer)).to_matrix(cast(Tensor, layer.weight).detach())
        matrix, factors, mask = Matrix.of_floats(weight), None, None
    packed, e = PackedWeight(matrix, any_rounds(inputs)), matrix.encoding
    if mask is None:
        pattern, pruned = None, 0 if e.bits else e.rows * e.cols - packed.nonzeros
    else:
        pruned = mask.numel() - int(mask.count_nonzero())
        pattern = _pattern_left(cast(SparseLayer, layer), kept)
    return Packed(packed, Description(e, pattern, pruned), RowFactors(factors))


def _pattern_left(layer: SparseLayer, kept: Submatrix) -> str | None:
    """Shrinking that cuts through blocks or runs leaves their zeros without a pattern."""
    if not (prunings := layer.prunings()):
        return None
    pattern = prunings[0].pattern
    for marks, period in zip(kept, pattern.period, strict=True):
        if marks is not None and (marks.view(-1, period).sum(1) % period).any():
            return "unstructured"
    return str(pattern)


def input_grid(layer: nn.Module) -> InputGrid | None:
    """How the packed form of `layer` rounds its input."""
    quantizer = layer.activation_quantizer if isinstance(layer, SparseLayer) else None
    if quantizer is not None and quantizer.enabled and quantizer.bits and quantizer.lacks_range:
        raise ValueError(
            "its input has a static range, and has seen no data; train first, or pass some batches "
            "to compressor.calibrate()"
        )
    return None if quantizer is None else quantizer.fixed()


def any_rounds(inputs: Iterable[InputGrid | None]) -> bool:
    """Whether any layer of a tie could multiply in integers."""
    return any(grid is not None and grid.rounding is not None for grid in inputs)
