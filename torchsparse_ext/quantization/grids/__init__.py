"""Grids: the values that a group of weights or activations may take.

A new grid is one class in one file, imported here; `Grid` says what it needs.
"""

from .base import GRIDS, Grid
from .deepspeed import DeepSpeedActivationGrid
from .default import DefaultGrid
from .full_range import FullRangeGrid
