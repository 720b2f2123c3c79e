"""What `export` asks of a format."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..formats import dtype_name
from ..quantization import InputGrid
from ..utils.errors import and_more, warn
from .summary import ExportedLayer
from .weights import Weight


class Exporter:
    """Plans the export of one model. The constructor refuses whatever the format cannot hold."""

    def __init__(self, model: nn.Module, weights: list[Weight], example: Any) -> None:
        self.model, self.weights = model, weights
        self.layers: list[ExportedLayer] = []
        self.notes: list[str] = []
        if any(weight.layer.description.pruned for weight in weights):
            self.notes.append(
                "Pruned weights stay exactly zero, but this format stores and multiplies them like "
                "any other, so they save no space and no time."
            )

    def write(self, path: Path) -> None:
        """Write the file `path`, or the files of which it is the main one, in an empty folder."""
        raise NotImplementedError

    def caution(self, message: str) -> None:
        """Warn, and repeat the warning in the summary."""
        warn(message)
        self.notes.append(message)

    def note_float32_products(self) -> None:
        """Say that a runtime which decodes in float32 skips a rounding that the model has."""
        dtypes = {w.encoding.dtype for w in self.weights if w.encoding.bits} - {torch.float32}
        for name in sorted(map(dtype_name, dtypes)):
            self.notes.append(
                f"The model rounds each code times its scale to {name}. The runtime does not, and "
                "has the weights of model.float()."
            )

    def caution_of_dropped_input_grids(self, instead: str) -> None:
        """Warn of rounded inputs that matter to the answers, for a format that cannot say them."""
        layers = [item for weight in self.weights for item in weight.layers.items()]
        grids = {name: grid for name, layer in layers if (grid := layer.activation_quantizer)}
        if coarse := [name for name, grid in grids.items() if not is_dynamic_int8(grid)]:
            self.caution(
                f"{coarse[0]}{and_more(coarse)}: it rounds its input to fewer than 8 bits or to a "
                f"fixed range, which this format cannot say; {instead}, so the outputs will differ."
            )
        elif grids:
            self.notes.append(f"The recipe's rounding of inputs is not in the file: {instead}.")


def is_dynamic_int8(grid: InputGrid) -> bool:
    """Return whether inputs are rounded only to multiply in integers, which barely changes them."""
    return grid.bits == 8 and grid.range is None and grid.params is not None
