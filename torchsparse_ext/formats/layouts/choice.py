"""Which kernel layout a weight gets."""

from functools import lru_cache

from ..bits import count_bits
from ..matrix import DTYPES, Encoding, Matrix
from .base import REVISION, KernelLayout
from .panels import Panels
from .plain import Plain
from .slices import BlockSlices, Slices

# The share of zeros from which the sparse CPU kernel is ahead; see docs/performance.md.
SPARSE_FLOATS_FROM = 0.5
SPARSE_CODES_FROM = 0.68
SPARSE_OVER_INTEGERS_FROM = 0.8
SPARSE_OVER_BYTE_PRODUCTS_FROM = 0.87

# What an entry costs in 4x1 blocks, as a share of one that stands alone.
BLOCK_ENTRY_COST = 0.75


def choose_layout(
    matrix: Matrix, nonzeros: int, rounds_input: bool = False, has_byte_products: bool = False
) -> KernelLayout:
    """The fastest layout on the matrix's device. Any backend can run it."""
    e = matrix.encoding
    dense = Panels(e) if e.bits else Plain(e)
    over_integers = (
        SPARSE_OVER_BYTE_PRODUCTS_FROM if has_byte_products else SPARSE_OVER_INTEGERS_FROM
    )
    over_codes = over_integers if rounds_input else SPARSE_CODES_FROM
    most_entries = (1 - (over_codes if e.bits else SPARSE_FLOATS_FROM)) * e.rows * e.cols + 0.5
    if not matrix.values.is_cpu or BLOCK_ENTRY_COST * nonzeros > most_entries:
        return dense
    if e.rows % (height := BlockSlices.block_height) == 0:
        cost = BLOCK_ENTRY_COST * height * count_bits(matrix.block_bitmask(height))
        if cost < min(nonzeros, most_entries):
            return BlockSlices(e)
    return Slices(e) if nonzeros <= most_entries else dense


@lru_cache(maxsize=1024)
def parse_layout(key: str) -> KernelLayout:
    *fields, revision = key.split()
    if revision != REVISION:
        raise ValueError(
            "This program was exported by a release of torchsparse-ext that lays weights out "
            "differently; load the model from its checkpoint, and export it again."
        )
    name, rows, cols, dtype, bits, group_size, symmetric = fields
    encoding = Encoding(
        int(rows), int(cols), DTYPES[dtype], int(bits) or None, int(group_size), symmetric == "1"
    )
    kinds: dict[str, type[KernelLayout]] = {
        kind.name: kind for kind in (Plain, Panels, Slices, BlockSlices)
    }
    return kinds[name](encoding)
