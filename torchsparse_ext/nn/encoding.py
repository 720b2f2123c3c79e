"""Encodes a training or plain layer as what its packed form holds."""

from collections.abc import Iterable
from typing import NamedTuple, cast

from torch import nn

from ..formats import Matrix
from ..ops._packed_weight import PackedWeight
from ..quantization import WHOLE, InputGrid, Submatrix
from .kind import matrix_of
from .packed_state import Description
from .sparse import SparseLayer


class Packed(NamedTuple):
    """What the packed layers that share one weight have in common."""

    weight: PackedWeight
    description: Description


def pack_weight(
    layer: nn.Module, inputs: Iterable[InputGrid | None], remaining: Submatrix = WHOLE
) -> Packed:
    """Pack a training layer's effective weight, or a plain layer's with whatever zeros it has."""
    if isinstance(layer, SparseLayer):
        matrix, mask = layer.encode(remaining), remaining.of(layer.combined_mask())
    else:
        matrix, mask = Matrix.of_floats(matrix_of(layer)), None
    packed, e = PackedWeight(matrix, any_in_integers(inputs)), matrix.encoding
    if mask is None:
        pattern, pruned = None, 0 if e.bits else e.rows * e.cols - packed.nonzeros
    else:
        pruned = mask.numel() - int(mask.count_nonzero())
        pattern = _pattern_left(cast(SparseLayer, layer), remaining)
    return Packed(packed, Description(e, pattern, pruned))


def _pattern_left(layer: SparseLayer, remaining: Submatrix) -> str | None:
    """Name the pattern after shrinking, which destroys it by cutting through its units."""
    if not (prunings := layer.prunings()):
        return None
    pattern = prunings[0].pattern
    for marks, period in zip(remaining, pattern.period, strict=True):
        if marks is not None and (marks.view(-1, period).sum(1) % period).any():
            return "unstructured"
    return str(pattern)


def input_grid(layer: nn.Module) -> InputGrid | None:
    """Return how the packed form of `layer` will quantize its input, or None if it will not."""
    quantizer = layer.activation_quantizer if isinstance(layer, SparseLayer) else None
    if quantizer is not None and quantizer.enabled and quantizer.bits and quantizer.lacks_range:
        raise ValueError(
            "its input has a static range, and has seen no data; train first, or pass some batches "
            "to compressor.calibrate()"
        )
    return None if quantizer is None else quantizer.frozen()


def any_in_integers(inputs: Iterable[InputGrid | None]) -> bool:
    """Return whether any of the layers with these input grids could multiply in integers."""
    return any(grid is not None and grid.params is not None for grid in inputs)
