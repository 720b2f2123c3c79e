"""GGUF's block types: which of them holds an encoding exactly, and their bytes.

A block has one float16 scale, `d`. The K types also have an integer multiplier and offset for each
16 or 32 weights. Here every multiplier is 1, and every offset is the zero point, with `dmin = d`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import Encoding, Matrix
from ...formats.bits import pack_bits
from ..weights import code_bits, level_bits, recode, scales_as, splits_into

_RECIPE = "Quantize(..., bits=4, group_size=32, grid='full_range')"


def _planes(q: Tensor, bits: int, width: int) -> Tensor:
    """Pack [blocks, size] so that byte j of each `width` holds weights j, j + width, and so on.

    With 4 bits and a width of 16:    byte 0  w16 w0    byte 1  w17 w1    ...    byte 15  w31 w15
    """
    return pack_bits(q.unflatten(1, (-1, 8 // bits, width)).mT, bits).flatten(1)


def _repeated(q: Tensor, *pattern: int) -> Tensor:
    return q.new_tensor(pattern).expand(len(q), -1)


def _k_offsets(z: Tensor) -> list[Tensor]:
    """Return the 12 bytes of eight 6-bit multipliers, all 1, and eight 6-bit offsets, all `z`."""
    return [_repeated(z, 1, 1, 1, 1), (z | z >> 4 << 6).expand(-1, 4), (z << 4 | 1).expand(-1, 4)]


# Each returns a block's fields in order, from its codes `q`, the bytes of `d`, and its zero point.
def _q4_0(q: Tensor, d: Tensor, z: Tensor) -> list[Tensor]:
    return [d, _planes(q, 4, 16)]


def _q5_0(q: Tensor, d: Tensor, z: Tensor) -> list[Tensor]:
    return [d, pack_bits(q >> 4, 1), _planes(q & 15, 4, 16)]


def _q8_0(q: Tensor, d: Tensor, z: Tensor) -> list[Tensor]:
    return [d, q ^ 128]  # two's complement


def _tq2_0(q: Tensor, d: Tensor, z: Tensor) -> list[Tensor]:
    return [_planes(q - 1, 2, 32), d]


def _q2_k(q: Tensor, d: Tensor, z: Tensor) -> list[Tensor]:
    return [(z << 4 | 1).expand(-1, 16), _planes(q, 2, 32), d, d]


def _q3_k(q: Tensor, d: Tensor, z: Tensor) -> list[Tensor]:
    # A multiplier of 1 is stored as 33: sixteen low nibbles of 1, then sixteen high pairs of 2.
    multipliers = _repeated(q, *[0x11] * 8, *[0xAA] * 4)
    return [_planes(q >> 2, 1, 32), _planes(q & 3, 2, 32), multipliers, d]


def _q4_k(q: Tensor, d: Tensor, z: Tensor) -> list[Tensor]:
    return [d, d, *_k_offsets(z), _planes(q, 4, 32)]


def _q5_k(q: Tensor, d: Tensor, z: Tensor) -> list[Tensor]:
    return [d, d, *_k_offsets(z), _planes(q >> 4, 1, 32), _planes(q & 15, 4, 32)]


def _q6_k(q: Tensor, d: Tensor, z: Tensor) -> list[Tensor]:
    return [_planes(q & 15, 4, 64), _planes(q >> 4, 2, 32), _repeated(q, *[1] * 16), d]


class BlockType(NamedTuple):
    name: str  # in gguf.GGMLQuantizationType
    size: int
    bits: int
    symmetric: bool
    fields: Callable[[Tensor, Tensor, Tensor], list[Tensor]]

    def encoding(self, e: Encoding) -> Encoding:
        return replace(e, bits=self.bits, group_size=self.size, symmetric=self.symmetric)

    def holds(self, matrix: Matrix) -> bool:
        e = matrix.encoding
        is_wide_enough = self.bits >= (level_bits(e) if self.symmetric else code_bits(e))
        if not is_wide_enough or e.cols % self.size or not splits_into(e, self.size):
            return False
        return self.name != "TQ2_0" or bool(matrix.values.min() > 0)  # it has no level -2

    def pack(self, matrix: Matrix) -> Tensor:
        """Return the blocks as uint8 [rows, bytes]."""
        blocks = recode(matrix, self.encoding(matrix.encoding))
        d = scales_as(blocks, torch.float16).reshape(-1, 1).view(torch.uint8)
        z = d[:, :0] if blocks.zero_points is None else blocks.zero_points.reshape(-1, 1)
        fields = self.fields(blocks.values.reshape(-1, self.size), d, z)
        return torch.cat(fields, 1).view(matrix.encoding.rows, -1)


# From the smallest. Q4_1 and Q5_1 are left out: float16 cannot always hold their offset, -z * d.
BLOCK_TYPES = (
    BlockType("TQ2_0", 256, 2, True, _tq2_0),
    BlockType("Q2_K", 256, 2, False, _q2_k),
    BlockType("Q3_K", 256, 3, True, _q3_k),
    BlockType("Q4_0", 32, 4, True, _q4_0),
    BlockType("Q4_K", 256, 4, False, _q4_k),
    BlockType("Q5_0", 32, 5, True, _q5_0),
    BlockType("Q5_K", 256, 5, False, _q5_k),
    BlockType("Q6_K", 256, 6, True, _q6_k),
    BlockType("Q8_0", 32, 8, True, _q8_0),
)


def choose_block_type(matrix: Matrix) -> BlockType:
    """Return the smallest type that holds a quantized matrix exactly, or raise."""
    e = matrix.encoding
    if e.cols % 32:
        raise ValueError(
            f"GGUF's blocks need a multiple of 32 columns, found {e.cols}; exclude this layer"
        )
    if not splits_into(e, 32):
        raise ValueError(
            f"GGUF's blocks of 32 cannot hold groups of {e.group_size}; use a multiple of 32, as "
            f"in {_RECIPE}"
        )
    if level_bits(e) > 8:
        raise ValueError(
            "GGUF has no type for asymmetric 8-bit weights; use Quantize(..., bits=8, "
            "symmetric=True), or fewer bits"
        )
    scales_as(matrix, torch.float16)
    return next(block_type for block_type in BLOCK_TYPES if block_type.holds(matrix))
