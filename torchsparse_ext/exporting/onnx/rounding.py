"""The rounding of a layer's input, with only the operators that ONNX has."""

import torch
from torch import Tensor

from ...formats import GridParams
from ..weights import Weight


def check_input_grids(weight: Weight) -> None:
    """Raise unless the graph can round the inputs of the weight's layers as they do."""
    for layer in weight.layers.values():
        if (grid := layer.activation_quantizer) is None:
            continue
        if grid.params is None or (grid.grid.keeps_signs(grid.bits) and grid.range is None):
            raise ValueError(
                "ONNX cannot round its input as it does; use QuantizeActivations with the default "
                "grid and 3 bits or more"
            )


def round_tokens(x: Tensor, grid: GridParams) -> Tensor:
    """Fake-quantize each token on the default grid, exactly as the reference backend does."""
    bits, symmetric, fixed_scale, fixed_zero = grid
    top = 2**bits - 1
    if fixed_scale:
        levels = (x / fixed_scale).round().clamp(symmetric - fixed_zero, top - fixed_zero)
        return levels * fixed_scale
    if symmetric:
        scale = _round_up_to_bfloat16(x.abs().amax(-1, keepdim=True) / (top // 2))
        return (x / scale).round() * scale
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scale = _round_up_to_bfloat16((high - low) / top)
    zero = (-low / scale).round().clamp(max=top)
    return (x / scale).round().maximum(-zero).minimum(top - zero) * scale


def _round_up_to_bfloat16(scale: Tensor) -> Tensor:
    """Round up to 8 significant bits, without a cast that a runtime might drop. 0 becomes 1."""

    def nearest(x: Tensor) -> Tensor:  # Veltkamp's splitting
        spread = x * (2.0**16 + 1)
        return spread - (spread - x)

    near = nearest(scale)
    # The factor adds from 0.625 to 1.25 units in the last place, which rounds to one.
    rounded = torch.where(near < scale, nearest(near * (1 + 1.25 / 256)), near)
    return torch.where(scale > 0, rounded, 1.0)
