"""Tunes the Triton configurations in configs.json for the GPU in this machine.

One setting at a time, each configuration (a row of that file) is replaced by the fastest nearby one
that gives correct results. It is then timed against cuBLAS, to decide when it is used by default.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu import timing
from torchsparse_ext.backends.errors import Unsupported
from torchsparse_ext.backends.triton import configs, cublas
from torchsparse_ext.backends.triton.configs import Config
from torchsparse_ext.backends.triton.masked_matmul import masked_matmul
from torchsparse_ext.backends.triton.masked_outer import masked_outer
from torchsparse_ext.backends.triton.packed_linear import packed_linear
from torchsparse_ext.formats import Panels
from torchsparse_ext.ops._fake_quantize import quantize

KERNELS = {kernel.__name__: kernel for kernel in (masked_matmul, masked_outer, packed_linear)}
LIMITS = {
    "block_m": (16, 256),
    "block_n": (64, 256),
    "block_k": (32, 256),
    "warps": (4, 8),
    "stages": (2, 6),
    "occupancy": (1, 8),
}
NOISE = 1.02  # a smaller speed-up than this counts as noise
MAX_LIVE = 0.9

Operands = list[tuple[Any, ...]]


def neighbours(row: Config, setting: str) -> Iterator[Config]:
    """Yield copies of `row` with `setting` one step lower and one step higher.

    A row that skips empty tiles keeps its tile size, which is the block pattern that it serves.
    """
    if row.max_live is not None and setting in ("block_n", "block_k"):
        return
    value, (low, high) = getattr(row, setting), LIMITS[setting]
    for other in (value - 1, value + 1) if setting == "stages" else (value // 2, value * 2):
        if low <= other <= high:
            yield replace(row, **{setting: other})


@dataclass(frozen=True)
class Tuner:
    shapes: Sequence[tuple[int, int]] = ((4096, 4096), (14336, 4096))
    many_tokens: int = 4096  # used to time a row that has no max_tokens
    seconds: Callable[[Callable[..., Tensor], Operands], float] = timing.seconds

    def tune(self, row: Config) -> Config:
        problems = self.problems(row, None if row.max_live is None else 0.5)
        best, fastest = row, self.time(row, problems)
        for setting in LIMITS:
            for candidate in neighbours(best, setting):
                if (taken := self.time(candidate, problems)) * NOISE < fastest:
                    best, fastest = candidate, taken
        if math.isinf(fastest):
            raise RuntimeError(f"{row} and its neighbours are wrong or too large for this card.")
        if row.max_live is None:
            return replace(best, automatic=self.time_of_cublas(row, problems) > fastest)
        return replace(best, max_live=self.break_even(best))

    def break_even(self, row: Config) -> float:
        """Return the fraction of non-empty tiles at which skipping is as fast as not skipping."""
        full = self.problems(row, 1.0)
        tokens = row.max_tokens or self.many_tokens
        (plain,) = configs.lookup(row.kernel, row.itemsize, tokens, skipping=False)
        rival = min(self.time_of_cublas(row, full), self.time(plain, full))
        at_quarter, at_full = self.time(row, self.problems(row, 0.25)), self.time(row, full)
        share = 0.25 + 0.75 * (rival - at_quarter) / max(at_full - at_quarter, 1e-12)
        return round(min(max(share, 0.0), MAX_LIVE), 2)

    def problems(self, row: Config, live: float | None) -> list[Operands]:
        def make(shape: tuple[int, int]) -> tuple[Any, ...]:
            random = partial(
                timing.random, dtype=torch.float32 if row.itemsize == 4 else torch.half
            )
            x = random(row.max_tokens or self.many_tokens, shape[1])
            if row.kernel == "packed_linear":
                matrix = quantize(random(*shape), 4, 128, True, None)
                layout = Panels(matrix.encoding)
                return layout, layout.pack(matrix), x, None
            block = (1, 1) if live is None else (row.block_n, row.block_k)
            mask = timing.block_mask(shape, block, 0.5 if live is None else 1 - live)
            if row.kernel == "masked_outer":
                return random(len(x), shape[0]), x, mask
            return x, random(*shape), mask, None

        return [timing.copies(partial(make, s), s[0] * s[1] // 2) for s in self.shapes]

    def time(self, row: Config, problems: list[Operands]) -> float:
        """Return the geometric mean time, or infinity if `row` is wrong or does not fit the GPU."""
        kernel = partial(KERNELS[row.kernel], config=row)
        for operands, *_ in problems:
            expected = getattr(cublas, row.kernel)(*operands).float()
            try:
                error = (kernel(*operands) - expected).norm()
            except Unsupported:
                return math.inf
            if not error <= (1e-5 if row.itemsize == 4 else 2e-3) * expected.norm():
                print(f"wrong answer from {row}", file=sys.stderr)
                return math.inf
        return self._mean(kernel, problems)

    def time_of_cublas(self, row: Config, problems: list[Operands]) -> float:
        return self._mean(getattr(cublas, row.kernel), problems)

    def _mean(self, function: Callable[..., Tensor], problems: list[Operands]) -> float:
        times = [self.seconds(function, operands) for operands in problems]
        return math.prod(times) ** (1 / len(times))


def write_table(rows: Iterable[Config], tuned_on: str | None, path: Path) -> None:
    lines = ",\n".join(f"    {json.dumps(asdict(row))}" for row in rows)
    path.write_text(f'{{\n  "tuned_on": {json.dumps(tuned_on)},\n  "rows": [\n{lines}\n  ]\n}}\n')


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_tune", description=__doc__)
    parser.add_argument("--kernel", choices=KERNELS, help="leave the other kernels' rows alone")
    parser.add_argument("--output", type=Path, default=configs.PATH)
    options = parser.parse_args()
    if not timing.HAS_GPU:
        sys.exit("gpu-tune: torch sees no GPU; run it on the card that the table is for.")

    rows = list(configs.table())
    for index, row in enumerate(rows):
        if options.kernel in (None, row.kernel):
            rows[index] = Tuner().tune(row)
            print(rows[index], flush=True)
            write_table(rows, torch.cuda.get_device_name(), options.output)


if __name__ == "__main__":
    main()
