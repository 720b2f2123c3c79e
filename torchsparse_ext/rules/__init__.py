"""Rules: which layers, and what target."""

from .activations import QuantizeActivations
from .base import LayerRule, Rule
from .keep_layers import KeepLayers
from .prune import Prune
from .quantize import Quantize
from .schedule import Schedule
