"""Bit layouts of a compressed weight, each with its pack and unpack in plain PyTorch.

`Matrix` is the form that they all convert through. `stored` is what files hold; the subclasses of
`Layout` are what kernels read, and may change from one release to the next.
"""

from .choice import choose_layout, parse_layout
from .layout import Layout
from .matrix import DTYPES, MAX_SIDE, Encoding, Matrix, Rounding, dtype_name
from .panels import Panels
from .plain import Plain
from .slices import Blocks, Slices

__all__ = [
    "DTYPES",
    "MAX_SIDE",
    "Blocks",
    "Encoding",
    "Layout",
    "Matrix",
    "Panels",
    "Plain",
    "Rounding",
    "Slices",
    "choose_layout",
    "dtype_name",
    "parse_layout",
]
