"""Quantization of weights and activations: grids, roundings, and the transforms that use them."""

from .activations import ActivationQuantizer, InputGrid
from .grids import GRIDS, DefaultGrid, FullRangeGrid, Grid
from .roundings import ROUNDINGS, CalibratedRounding
from .weights import WHOLE, Submatrix, WeightQuantizer
