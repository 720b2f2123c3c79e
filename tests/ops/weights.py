"""Compressed weights in every layout and encoding."""

from unittest import mock

import torch

from torchsparse_ext import use_backend
from torchsparse_ext.formats import Matrix, PairedSlices, Panels, Plain, Slices
from torchsparse_ext.ops import _packed_weight
from torchsparse_ext.ops._fake_quantize import quantize
from torchsparse_ext.ops._full_range_fake_quantize import full_range_quantize

# bits, group_size, and symmetric or "full_range", which has negative scales and a code of 0
GRIDS = [
    (4, 128, True),
    (4, 32, False),
    (8, None, True),
    (8, 50, False),
    (3, 200, True),
    (2, 5, True),
    (1, 64, True),
    (4, 32, "full_range"),
    (8, None, "full_range"),
    (2, 20, "full_range"),
]
CASES = [(Plain, None), (Slices, None)] + [(kind, g) for kind in (Slices, Panels) for g in GRIDS]
CASES += [(PairedSlices, grid) for grid in ((4, 256, True), (4, 32, False), (8, None, False))]
CASES += [(PairedSlices, (bits, 256, "full_range")) for bits in (4, 8)]


def case_name(case):
    return f"{case[0].name}-{case[1]}"


def random_matrix(rows, cols, grid, dtype=torch.float32, density=0.2):
    """Rows of very different fullness, an empty one and a full one among them."""
    mask = torch.rand(rows, cols) < 2 * density * torch.rand(rows, 1)
    mask[rows // 2], mask[0] = False, True
    weight = torch.randn(rows, cols).masked_fill(~mask, 0).to(dtype)
    return encoded(weight, grid, mask)


def encoded(weight, grid, mask):
    if grid is not None and grid[2] == "full_range":
        with use_backend("reference"):  # a GPU's Triton, if it is under test, refuses CPU tensors
            return full_range_quantize(weight, *grid[:2], None, mask)
    return Matrix.of_floats(weight) if grid is None else quantize(weight, *grid, mask)


def packed_as(kind, matrix, device):
    with mock.patch.object(_packed_weight, "choose_layout", lambda found, *_: kind(found.encoding)):
        return _packed_weight.PackedWeight(matrix.convert(matrix.encoding.dtype, device))
