"""Rules: which layers, and what target."""

from .base import Rule, Targets, as_list
from .prune import Prune
from .quantize import Quantize

__all__ = ["Prune", "Quantize", "Rule", "Targets", "as_list"]
