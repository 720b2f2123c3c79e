"""Measures what compression has cost a model's outputs, and what it has gained."""

from .comparing import compare
from .result import Comparison
