"""Whole numbers of 1 to 8 bits, packed without gaps, lowest bit first.

Three-bit numbers a, b, c, ... (bit 0 of each byte on the right):

    byte 0  c1 c0 b2 b1 b0 a2 a1 a0
    byte 1  f0 e2 e1 e0 d2 d1 d0 c2
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pad_last(x: Tensor, size: int) -> Tensor:
    """Append zeros to `x` until its last dimension is `size` long."""
    return x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1]))


def _period(bits: int) -> tuple[int, int]:
    """Return the fewest numbers that fill whole bytes, and how many bytes that is."""
    return math.lcm(bits, 8) // bits, math.lcm(bits, 8) // 8


def pack_bits(numbers: Tensor, bits: int) -> Tensor:
    """Pack uint8 along the last dimension, whose final byte is filled up with zeros."""
    count = numbers.shape[-1]
    per_period, period_bytes = _period(bits)
    periods = ceil_div(count, per_period)
    numbers = pad_last(numbers, periods * per_period).unflatten(-1, (periods, per_period))
    packed = numbers.new_zeros(*numbers.shape[:-1], period_bytes)
    for i in range(per_period):
        byte, shift = divmod(i * bits, 8)
        packed[..., byte].add_(numbers[..., i], alpha=1 << shift)
        if shift + bits > 8:
            packed[..., byte + 1].add_(numbers[..., i] >> 8 - shift)
    return packed.flatten(-2)[..., : ceil_div(count * bits, 8)].contiguous()


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """Unpack the first `count` numbers along the last dimension, as uint8."""
    per_period, period_bytes = _period(bits)
    periods = ceil_div(packed.shape[-1], period_bytes)
    packed = pad_last(packed, periods * period_bytes).unflatten(-1, (periods, period_bytes))
    numbers = packed.new_empty(*packed.shape[:-1], per_period)
    for i in range(per_period):
        byte, shift = divmod(i * bits, 8)
        number = packed[..., byte] >> shift
        if shift + bits > 8:
            number |= packed[..., byte + 1] << 8 - shift
        numbers[..., i] = number.bitwise_and_((1 << bits) - 1)
    return numbers.flatten(-2)[..., :count].contiguous()


def count_bits(packed: Tensor) -> int:
    """Count the bits that are set in a uint8 tensor."""
    pairs = packed - (packed >> 1 & 0x55)
    nibbles = (pairs & 0x33) + (pairs >> 2 & 0x33)
    return int(((nibbles + (nibbles >> 4)) & 0x0F).sum(dtype=torch.int64))
