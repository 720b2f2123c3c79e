"""The order in which programs take the tiles of an output.

Row by row, the programs that run together would read all of one operand. In strips, they cover a
squarer patch, whose operands stay in the L2 cache. With strips of 3:

    0 3 6  9
    1 4 7 10
    2 5 8 11
    12 ...
"""

import triton
import triton.language as tl

STRIP = tl.constexpr(8)


@triton.jit
def own_tile(
    rows: tl.tensor, cols: tl.tensor, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr
) -> tl.tuple:
    """Return the row and column, in tiles, of the tile that this program owns."""
    down, across = (rows + TILE_ROWS - 1) // TILE_ROWS, (cols + TILE_COLS - 1) // TILE_COLS
    top = tl.program_id(0) // (STRIP * across) * STRIP
    place = tl.program_id(0) % (STRIP * across)
    height = tl.minimum(down - top, STRIP)
    return top + place % height, place // height
