"""Which values a weight or an input may take: a grid, at a width that a schedule may lower."""

from .activations import ActivationQuantizer, InputGrid
from .deepspeed_grid import DeepSpeedGrid
from .grids import DefaultGrid, Encoded, Grid, Kept
from .width import Quantization

__all__ = [
    "ActivationQuantizer",
    "DeepSpeedGrid",
    "DefaultGrid",
    "Encoded",
    "Grid",
    "InputGrid",
    "Kept",
    "Quantization",
]
