"""The sorted-slices layout: a sparse weight, ordered so that 8 rows at a time are equally long.

The weight is cut into bands of up to 256 rows, and a band into tiles of up to 128 columns. In a
tile, the rows are sorted by how many non-zeros they have and taken 8 at a time. Those 8 are a
slice, stored a step (one entry of each row) at a time and padded to its longest row, which the
sorting keeps to a few percent:

              step 0  step 1  step 2
    row 17      3       40      97        the column of each entry within the tile;
    row  4     12       13      88        its value has the same place in `values`
     ...
    row 90      7      101       0        padding: column 0, with the value that means zero

    edges        [tiles + 1]                              int32  first column of each tile
    offsets      [bands * tiles + 1]                      int64  first step of each tile
    lengths      [bands, tiles, slices]                   uint8  steps of each slice
    rows         [bands, tiles, slices, 8]                uint8  row within the band
    scales       [bands, tiles, slices, tile_groups, 8]   bfloat16, if quantized
    zero_points  [bands, tiles, slices, tile_groups, 8]   uint8, if asymmetric
    columns      [steps, 8]                               uint8
    values       [steps, 8]     floats, 8-bit codes, or 4-bit codes with the even one lowest

Nothing here depends on the vector width.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from ..bits import ceil_div, count_bits, pack_bits, unpack_bits
from ..matrix import Matrix
from .base import ALIGNMENT, LAYOUTS, Arrays, CallKernel, KernelLayout, Workload, group_parameters

SLICE_ROWS = 8
BAND_ROWS = 256
TILE_GROUPS = 8

# The time of an entry in 4x1 blocks, as a share of that of one that stands alone.
BLOCK_ENTRY_COST = 0.75
# Likewise in paired slices: of an entry, by the bits of its code, and of each row in each tile.
PAIRED_ENTRY_COST, PAIRED_RUN_COST = {4: 0.32, 8: 0.6}, 1.7


@LAYOUTS.register
class Slices(KernelLayout):
    name = "slices"
    cpu_kernels: ClassVar = {
        "struct": "Slices",
        "linear": "slices_linear",
        "lookup": "slices_lookup",
    }
    block_height: ClassVar[int] = 1
    tile_columns: ClassVar[int] = 128  # at most
    length_unit: ClassVar[int] = 1  # the steps that each of `lengths` counts

    @classmethod
    def cost(cls, workload: Workload, to_beat: float) -> float:
        return workload.nonzeros if workload.matrix.values.is_cpu else math.inf

    @cached_property
    def band_rows(self) -> int:
        # Threads take whole bands, so any but a small weight has a multiple of 4 of them.
        rows = self.encoding.rows
        bands = ceil_div(rows, 4 * BAND_ROWS) * 4 if rows > BAND_ROWS else 1
        return ceil_div(rows, bands * SLICE_ROWS) * SLICE_ROWS

    @property
    def bands(self) -> int:
        return ceil_div(self.encoding.rows, self.band_rows)

    @property
    def tile_groups(self) -> int:
        e = self.encoding
        return max(1, min(self.tile_columns // e.group_size, TILE_GROUPS, e.groups))

    @cached_property
    def edges(self) -> list[int]:
        """The first column of each tile, which is a few whole groups or part of one wide group."""
        cols, span = self.encoding.cols, self.tile_groups * self.encoding.group_size
        width = ceil_div(span, ceil_div(span, self.tile_columns))
        spans = (range(start, min(start + span, cols), width) for start in range(0, cols, span))
        return [edge for edges in spans for edge in edges] + [cols]

    @property
    def tiles(self) -> int:
        return len(self.edges) - 1

    @cached_property
    def arrays(self) -> Arrays:
        slices = (self.bands, self.tiles, self.band_rows // SLICE_ROWS)
        return {
            "edges": (torch.int32, (self.tiles + 1,)),
            "offsets": (torch.int64, (self.bands * self.tiles + 1,)),
            "lengths": (torch.uint8, slices),
            "rows": (torch.uint8, (*slices, SLICE_ROWS)),
            **self._group_arrays(*slices, self.tile_groups, SLICE_ROWS),
        }

    def nbytes(self, steps: int, with_values: bool = True) -> int:
        step_bytes = SLICE_ROWS + with_values * self._step_bytes
        return self.offsets["end"] + steps * step_bytes + ALIGNMENT

    def new_buffer(self, steps: int, device: torch.device, with_values: bool = True) -> Tensor:
        """Return a buffer with room for `steps`, which holds its edges and otherwise zeros."""
        data = torch.zeros(self.nbytes(steps, with_values), dtype=torch.uint8, device=device)
        self.view(data, "edges").copy_(torch.tensor(self.edges))
        return data

    def pack(self, matrix: Matrix) -> Tensor:
        e, matrix, device = self.encoding, matrix.sparse(), matrix.values.device
        edges = torch.tensor(self.edges, device=device)
        row, column = matrix.present().nonzero(as_tuple=True)
        tile = torch.bucketize(column, edges, right=True) - 1

        # A run is one row's entries in one tile; runs follow each other in `values`.
        run = row * self.tiles + tile
        counts = run.bincount(minlength=self.bands * self.band_rows * self.tiles)
        step_in_run = torch.arange(len(run), device=device) - (counts.cumsum(0) - counts)[run]
        by_tile = counts.view(self.bands, self.band_rows, self.tiles).mT
        sorted_counts, order = by_tile.sort(descending=True, stable=True)
        units = (sorted_counts[..., ::SLICE_ROWS] + self.length_unit - 1) // self.length_unit
        lengths = (units * self.length_unit).contiguous()
        first_steps = lengths.flatten().cumsum(0).view_as(lengths) - lengths

        data = self.new_buffer(int(lengths.sum()), device)
        self.view(data, "offsets")[1:] = lengths.sum(2).flatten().cumsum(0)
        self.view(data, "lengths").copy_(units)
        self.view(data, "rows").flatten(2).copy_(order)
        source, exists = self._group_positions(data)
        for name, per_group in group_parameters(matrix).items():
            self.view(data, name)[exists] = per_group.flatten()[source[exists]]

        band = row // self.band_rows
        place = order.argsort()[band, tile, row % self.band_rows]
        step, lane = first_steps[band, tile, place // SLICE_ROWS] + step_in_run, place % SLICE_ROWS
        columns, stored = self._entries(data)
        columns[step, lane] = (column - edges[tile]).to(torch.uint8)
        values = self._padding(data, self._slice_of_step(data)).to(matrix.values.dtype)
        values[step, lane] = matrix.values
        stored.copy_(pack_bits(values, e.code_bits) if e.bits else values.view(torch.uint8))
        return data

    def pack_natively(self, matrix: Matrix, call: CallKernel) -> Tensor:
        matrix = matrix.sparse()
        assert matrix.bitmask is not None
        return self.fill_natively(matrix.bitmask, matrix, call)[0]

    def fill_natively(
        self, bitmask: Tensor, matrix: Matrix | None, call: CallKernel
    ) -> tuple[Tensor, int]:
        """Return the buffer of a sparse `matrix` (if None, the bitmask's index), and its steps."""
        plan = self.new_buffer(0, bitmask.device)
        steps = call("plan_slices", bitmask, plan)
        data = self.new_buffer(steps, bitmask.device, with_values=matrix is not None)
        data[: len(plan)] = plan
        arrays = (matrix.values, matrix.scales, matrix.zero_points) if matrix else (None,) * 3
        call("fill_slices", bitmask, *arrays, data)
        return data, steps

    def struct_fields(self) -> dict[str, int]:
        names = ("bands", "band_rows", "tiles", "tile_groups", "block_height", "length_unit")
        sizes = {name: getattr(self, name) for name in names}
        return super().struct_fields() | sizes | {"columns": self.offsets["end"]}

    def unpack(self, data: Tensor) -> Matrix:
        e = self.encoding
        columns, stored = self._entries(data)
        values = unpack_bits(stored, e.code_bits, SLICE_ROWS) if e.bits else stored.view(e.dtype)
        slice_of_step = self._slice_of_step(data)
        tile = slice_of_step // (self.band_rows // SLICE_ROWS) % self.tiles
        row = self._global_rows(data).view(-1, SLICE_ROWS)[slice_of_step]
        position = row * e.cols + self.view(data, "edges")[tile, None] + columns
        real = (columns != 0) | (values != self._padding(data, slice_of_step))

        parameters = {}
        source, exists = self._group_positions(data)
        for name in ("scales", "zero_points"):
            if (array := self.view(data, name)).numel():
                parameters[name] = array.new_empty(e.rows, e.groups)
                parameters[name].view(-1)[source[exists]] = array[exists]
        nothing = data.new_zeros(e.rows, ceil_div(e.cols, 8))
        matrix = Matrix(e, values.new_empty(0), bitmask=nothing, **parameters).dense()
        matrix.values.view(-1)[position[real]] = values[real]
        return matrix

    @property
    def _step_bytes(self) -> int:
        return self.encoding.code_bits or SLICE_ROWS * self.encoding.dtype.itemsize

    def _entries(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """Return views of the columns and of the values' bytes, with one row for each step."""
        steps = int(self.view(data, "offsets")[-1])
        columns = self.offsets["end"]
        values = columns + steps * SLICE_ROWS
        return (
            data[columns:values].view(steps, SLICE_ROWS),
            data[values : values + steps * self._step_bytes].view(steps, self._step_bytes),
        )

    def _slice_of_step(self, data: Tensor) -> Tensor:
        return torch.repeat_interleave(
            self.view(data, "lengths").flatten().long() * self.length_unit
        )

    def _padding(self, data: Tensor, slice_of_step: Tensor) -> Tensor:
        """Return the value that means zero in column 0 of each entry's row and tile, [steps, 8]."""
        if self.encoding.zero_code is None:
            return self.view(data, "zero_points").flatten(0, 2)[slice_of_step, 0]
        return data.new_full((len(slice_of_step), SLICE_ROWS), self.encoding.zero_code)

    def _global_rows(self, data: Tensor) -> Tensor:
        first_rows = torch.arange(self.bands, device=data.device) * self.band_rows
        return first_rows.view(-1, 1, 1, 1) + self.view(data, "rows")

    def _group_positions(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """Return each stored scale's index in a flat [rows, groups], and whether it has one."""
        e = self.encoding
        first_groups = self.view(data, "edges")[:-1].long() // e.group_size
        group = first_groups[:, None] + torch.arange(self.tile_groups, device=data.device)
        row, group = self._global_rows(data).unsqueeze(3), group.view(1, self.tiles, 1, -1, 1)
        return row * e.groups + group, (row < e.rows) & (group < e.groups)


@LAYOUTS.register
class BlockSlices(Slices):
    """Sorted slices for a weight pruned in blocks of 4 rows by 1 column, or multiples of that.

    A row also stores the zeros in columns that any of its four uses. All four are then equally
    long, the stable sort keeps them together, and a kernel loads an activation once for them.
    """

    name = "blocks"
    cpu_kernels = Slices.cpu_kernels
    block_height = 4

    @classmethod
    def cost(cls, workload: Workload, to_beat: float) -> float:
        matrix, height = workload.matrix, cls.block_height
        is_hopeless = BLOCK_ENTRY_COST * workload.nonzeros > to_beat
        if is_hopeless or not matrix.values.is_cpu or matrix.encoding.rows % height:
            return math.inf
        return BLOCK_ENTRY_COST * height * count_bits(matrix.block_bitmask(height))

    def pack(self, matrix: Matrix) -> Tensor:
        bitmask = matrix.block_bitmask(self.block_height).repeat_interleave(self.block_height, 0)
        widened = replace(matrix, bitmask=bitmask)
        values = matrix.dense().values.masked_select(widened.present())
        return super().pack(replace(widened, values=values))


@LAYOUTS.register
class PairedSlices(Slices):
    """Sorted slices for codes that multiply quantized activations, two steps at a time.

    Slices have an even number of steps, and `lengths` counts pairs of them. A tile lies within one
    group, so that a row's entries in it can be summed as integers. It is up to 256 columns wide,
    since a column of bytes takes less cache than one of floats.
    """

    name = "pairs"
    cpu_kernels: ClassVar = Slices.cpu_kernels | {"integer_linear": "integer_slices_linear"}
    tile_columns, length_unit = 256, 2

    @classmethod
    def cost(cls, workload: Workload, to_beat: float) -> float:
        e = workload.matrix.encoding
        if not (e.bits and workload.rounds_input and workload.matrix.values.is_cpu):
            return math.inf
        groups, value_bytes = e.rows * e.groups, e.code_bits / 8
        runs = groups * ceil_div(e.group_size, cls.tile_columns)
        # A run has a row's number and about one entry of padding; a group has a scale.
        in_slices = (1 + value_bytes) * workload.nonzeros + 2 * groups
        in_pairs = in_slices + (2 + value_bytes) * runs
        in_panels = value_bytes * e.rows * e.cols + 2 * groups
        # Short groups and few zeros take too many bytes, and one token is bound by reading those.
        if in_pairs > 1.15 * (in_panels if e.group_size >= 128 else min(in_slices, in_panels)):
            return math.inf
        return PAIRED_ENTRY_COST[e.code_bits] * workload.nonzeros + PAIRED_RUN_COST * runs

    @property
    def tile_groups(self) -> int:
        return 1
