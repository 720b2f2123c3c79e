"""The forms of a compressed weight, each with its pack and unpack in plain PyTorch.

`Matrix` is the form that they all convert through. `stored` is what files hold, and never changes.
`layouts/` is what kernels read, and may change from one release to the next.
"""

from .layouts.base import KernelLayout
from .layouts.choice import choose_layout, parse_layout
from .layouts.panels import NarrowPanels, Panels
from .layouts.plain import Plain
from .layouts.slices import BlockSlices, PairedSlices, Slices
from .matrix import DTYPES, MAX_SIDE, Encoding, GridParams, Matrix, dtype_name

# Those that native code can read without being told the names of their kernels.
BUILT_IN_LAYOUTS = (Plain, Panels, NarrowPanels, Slices, BlockSlices, PairedSlices)
