"""Which values a weight or an input may take: a grid, at a width that a schedule may lower."""

from .activations import ActivationQuantizer, InputGrid
from .grids.deepspeed import DeepSpeedGrid
from .grids.default import DefaultGrid, Encoded, Grid, Submatrix
from .weights import WeightQuantizer

__all__ = [
    "ActivationQuantizer",
    "DeepSpeedGrid",
    "DefaultGrid",
    "Encoded",
    "Grid",
    "InputGrid",
    "Submatrix",
    "WeightQuantizer",
]
