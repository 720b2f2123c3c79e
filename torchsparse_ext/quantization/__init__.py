"""Which values a weight may take: a grid, at a width that a schedule may lower."""

from .grids import DefaultGrid, Grid
from .width import Quantization

__all__ = ["DefaultGrid", "Grid", "Quantization"]
