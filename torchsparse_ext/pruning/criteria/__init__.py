"""Criteria score the importance of weights. `base.py` says how to write a new one."""

from .base import CRITERIA, Criterion
from .calibrated import Calibrated, PruningRequest
from .magnitude import Magnitude
from .movement import Movement
from .pst import PST
from .refit import Refit
from .snip_momentum import SnipMomentum
from .sparsegpt import SparseGPT
from .wanda import Wanda
