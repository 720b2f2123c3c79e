"""Chooses a layout for a weight, and finds a layout by its key."""

import math
from functools import lru_cache

from ...utils.errors import located
from ..matrix import DTYPES, Encoding, Matrix
from .base import LAYOUTS, REVISION, KernelLayout, Workload


def choose_layout(
    matrix: Matrix, nonzeros: int, rounds_input: bool = False, has_byte_products: bool = False
) -> KernelLayout:
    """Return the registered layout with the lowest cost for this matrix on its device."""
    workload = Workload(matrix, nonzeros, rounds_input, has_byte_products)
    costs: dict[str, float] = {}
    # A tie goes to the name that sorts last, so the order of imports never matters.
    for name in sorted(LAYOUTS, reverse=True):
        costs[name] = LAYOUTS[name].cost(workload, min(costs.values(), default=math.inf))
    return LAYOUTS[min(costs, key=costs.__getitem__)](matrix.encoding)


@lru_cache(maxsize=1024)
def parse_layout(key: str) -> KernelLayout:
    """Return the layout whose `key` this is. Exported programs hold such keys."""
    *fields, revision = key.rsplit(maxsplit=7)
    if revision != REVISION:
        raise ValueError(
            "This program was exported by a release of torchsparse-ext that lays weights out "
            "differently; load the model from its checkpoint, and export it again."
        )
    name, rows, cols, dtype, bits, group_size, symmetric = fields
    encoding = Encoding(
        int(rows), int(cols), DTYPES[dtype], int(bits) or None, int(group_size), symmetric == "1"
    )
    with located(f"the packed weight {key!r}"):
        return LAYOUTS.find(name)(encoding)
