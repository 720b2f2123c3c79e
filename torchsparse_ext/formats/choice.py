"""Which kernel layout a weight gets."""

from functools import lru_cache

import torch

from .layout import Layout
from .matrix import DTYPES, Encoding
from .panels import Panels
from .plain import Plain
from .slices import Slices

# The share of zeros from which the sparse CPU kernel is ahead; see docs/performance.md.
SPARSE_FLOATS_FROM = 0.5
SPARSE_CODES_FROM = 0.68


def choose_layout(encoding: Encoding, nonzeros: int, device: torch.device) -> Layout:
    """The fastest layout on `device`. It never depends on the backend, so any can run it."""
    zeros = 1 - nonzeros / (encoding.rows * encoding.cols)
    sparse_from = SPARSE_CODES_FROM if encoding.bits else SPARSE_FLOATS_FROM
    if device.type == "cpu" and zeros >= sparse_from:
        return Slices(encoding)
    return Panels(encoding) if encoding.bits else Plain(encoding)


@lru_cache(maxsize=1024)
def parse_layout(key: str) -> Layout:
    name, rows, cols, dtype, bits, group_size, symmetric = key.split()
    encoding = Encoding(
        int(rows), int(cols), DTYPES[dtype], int(bits) or None, int(group_size), symmetric == "1"
    )
    kinds: dict[str, type[Layout]] = {kind.name: kind for kind in (Plain, Panels, Slices)}
    return kinds[name](encoding)
