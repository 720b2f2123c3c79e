"""The panels layout: dense codes, with 16 rows interleaved so that one vector load serves many.

A word holds consecutive columns of one row, 8 of 4 bits or 4 of 8 bits:

    bit 31                             0
        | c7 | c6 | c5 | c4 | c3 | c2 | c1 | c0 |

A panel holds word 0 of each of its 16 rows, then word 1 of each, and so on:

    words        [panels, row_words, 16]  uint32
    scales       [panels, groups, 16]     bfloat16
    zero_points  [panels, groups, 16]     uint8, if asymmetric

Every group starts on a new word. Spare codes, and the spare rows of the last panel, are zero bits.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bits import ceil_div, pack_bits, pad_last, unpack_bits
from ..matrix import Matrix
from .base import LAYOUTS, Arrays, CallKernel, KernelLayout, Workload, group_parameters

PANEL_HEIGHT = 16
_NIBBLE_ONES = 0x11111111

# The sparsity from which the sparse CPU kernel is faster than the float kernel, the integer kernel,
# and the integer kernel with a dot product of bytes; see docs/performance.md.
SPARSE_FROM, SPARSE_OVER_INTEGERS_FROM, SPARSE_OVER_BYTE_PRODUCTS_FROM = 0.68, 0.8, 0.87


@LAYOUTS.register
class Panels(KernelLayout):
    name = "panels"
    cpu_kernels: ClassVar = {
        "struct": "Panels",
        "linear": "panels_linear",
        "integer_linear": "integer_panels_linear",
        "lookup": "panels_lookup",
    }

    @classmethod
    def cost(cls, workload: Workload, to_beat: float) -> float:
        e, has_dot = workload.matrix.encoding, workload.has_byte_products
        in_integers = SPARSE_OVER_BYTE_PRODUCTS_FROM if has_dot else SPARSE_OVER_INTEGERS_FROM
        sparse_from = in_integers if workload.rounds_input else SPARSE_FROM
        return (1 - sparse_from) * e.rows * e.cols + 0.5 if e.bits else math.inf

    @property
    def panels(self) -> int:
        return ceil_div(self.encoding.rows, PANEL_HEIGHT)

    @property
    def word_codes(self) -> int:
        return 32 // self.encoding.code_bits

    @property
    def group_words(self) -> int:
        return ceil_div(self.encoding.group_size, self.word_codes)

    @property
    def row_words(self) -> int:
        whole_groups, rest = divmod(self.encoding.cols, self.encoding.group_size)
        return whole_groups * self.group_words + ceil_div(rest, self.word_codes)

    @cached_property
    def arrays(self) -> Arrays:
        words: Arrays = {"words": (torch.int32, (self.panels, self.row_words, PANEL_HEIGHT))}
        return words | self._group_arrays(self.panels, self.encoding.groups, PANEL_HEIGHT)

    def pack(self, matrix: Matrix) -> Tensor:
        e = self.encoding
        codes = pad_last(matrix.dense().values, e.groups * e.group_size)
        codes = pad_last(codes.unflatten(1, (e.groups, -1)), self.group_words * self.word_codes)
        codes = codes.flatten(1)[:, : self.row_words * self.word_codes]
        words = self._store_words(pack_bits(codes, e.code_bits).view(torch.int32))

        data = codes.new_zeros(self.offsets["end"])
        for name, by_row in ({"words": words} | group_parameters(matrix)).items():
            padded = F.pad(by_row, (0, 0, 0, -e.rows % PANEL_HEIGHT))
            self.view(data, name).copy_(padded.unflatten(0, (-1, PANEL_HEIGHT)).mT)
        return data

    def pack_natively(self, matrix: Matrix, call: CallKernel) -> Tensor:
        matrix, data = matrix.dense(), matrix.values.new_zeros(self.offsets["end"])
        call("fill_panels", matrix.values, matrix.scales, matrix.zero_points, data)
        return data

    def struct_fields(self) -> dict[str, int]:
        sizes = {name: getattr(self, name) for name in ("panels", "group_words", "row_words")}
        return super().struct_fields() | sizes | {"groups": self.encoding.groups, "narrow_bits": 0}

    def unpack(self, data: Tensor) -> Matrix:
        return self._unpack_rows(data, torch.arange(self.encoding.rows, device=data.device))

    def decode_rows(self, data: Tensor, indices: Tensor) -> Tensor:
        return self._unpack_rows(data, indices).decode()

    def _store_words(self, words: Tensor) -> Tensor:
        """Return [rows, row_words] words of codes in the form that the buffer holds."""
        return words

    def _load_words(self, stored: Tensor) -> Tensor:
        return stored

    def _unpack_rows(self, data: Tensor, indices: Tensor) -> Matrix:
        e = self.encoding

        def rows_of(name: str) -> Tensor:
            return self.view(data, name)[indices // PANEL_HEIGHT, :, indices % PANEL_HEIGHT]

        words = pad_last(
            self._load_words(rows_of("words")), e.groups * self.group_words
        ).contiguous()
        by_group = words.view(torch.uint8).unflatten(1, (e.groups, 4 * self.group_words))
        codes = unpack_bits(by_group, e.code_bits, e.group_size).flatten(1)[:, : e.cols]
        return Matrix(
            replace(e, rows=len(indices)),
            codes.contiguous(),
            rows_of("scales").contiguous(),
            None if e.symmetric else rows_of("zero_points").contiguous(),
        )


@LAYOUTS.register
class NarrowPanels(Panels):
    """Panels for codes of up to 3 bits, which store every four words of nibbles in two or three.

    At 2 bits, the second word of each pair fills the upper halves of the first word's nibbles. At 3
    bits, bit i of the fourth word's nibbles is the top bit of word i's:

        nibble of stored word 0    | d0 | a2 | a1 | a0 |
        nibble of stored word 1    | d1 | b2 | b1 | b0 |
        nibble of stored word 2    | d2 | c2 | c1 | c0 |
    """

    name = "narrow"
    cpu_kernels = Panels.cpu_kernels

    @classmethod
    def cost(cls, workload: Workload, to_beat: float) -> float:
        e = workload.matrix.encoding
        has_whole_fours = e.cols % 32 == 0 and e.group_size % 32 == 0
        if not (e.bits and e.bits <= 3 and has_whole_fours and workload.matrix.values.is_cpu):
            return math.inf
        return super().cost(workload, to_beat) - 0.25

    @property
    def narrow_bits(self) -> int:
        return 3 if self.encoding.bits == 3 else 2

    @cached_property
    def arrays(self) -> Arrays:
        shape = (self.panels, self.row_words // 4 * self.narrow_bits, PANEL_HEIGHT)
        return Panels(self.encoding).arrays | {"words": (torch.int32, shape)}

    def struct_fields(self) -> dict[str, int]:
        return super().struct_fields() | {"narrow_bits": self.narrow_bits}

    def _store_words(self, words: Tensor) -> Tensor:
        a, b, c, d = words.unflatten(1, (-1, 4)).unbind(2)
        if self.narrow_bits == 2:
            return torch.stack([a | b << 2, c | d << 2], 2).flatten(1)
        stored = [word | (d >> bit & _NIBBLE_ONES) << 3 for bit, word in enumerate((a, b, c))]
        return torch.stack(stored, 2).flatten(1)

    def _load_words(self, stored: Tensor) -> Tensor:
        words = stored.unflatten(1, (self.row_words // 4, self.narrow_bits)).unbind(2)
        if self.narrow_bits == 2:
            wide = [word >> shift & 3 * _NIBBLE_ONES for word in words for shift in (0, 2)]
        else:
            a, b, c = ((word >> 3 & _NIBBLE_ONES) << bit for bit, word in enumerate(words))
            wide = [*(word & 7 * _NIBBLE_ONES for word in words), a | b | c]
        return torch.stack(wide, 2).flatten(1)
