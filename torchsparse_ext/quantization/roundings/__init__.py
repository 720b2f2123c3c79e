"""Roundings: how a weight's value is picked on its grid.

A new rounding is one class in one file, imported here. It derives from `NoiseRounding` if it acts
in training, or from `CalibratedRounding` if it needs data.
"""

from .base import ROUNDINGS, CalibratedRounding, Nearest, NoiseRounding, Rounding
from .gptq import GPTQ
from .refit import RefitRounding
from .stochastic import Stochastic
