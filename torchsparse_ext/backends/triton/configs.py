"""The table of tile sizes and routes in configs.json, which `make gpu-tune` rewrites."""

import json
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

PATH = Path(__file__).with_name("configs.json")


@dataclass(frozen=True)
class Config:
    """How one kernel runs on one range of sizes. `x` is [M, K] and the weight [N, K]."""

    kernel: str
    itemsize: int
    max_tokens: int | None  # the largest M that it serves; None for no limit
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    # K is split until there are this many programs for each multiprocessor; 0 never splits.
    occupancy: int = 0
    # False where cuBLAS is faster, so that only `use_backend("triton")` runs the row.
    automatic: bool = True
    # Only in rows that skip empty tiles: the share of live tiles up to which skipping is faster.
    max_live: float | None = None


@cache
def table() -> tuple[Config, ...]:
    return tuple(Config(**row) for row in json.loads(PATH.read_text())["rows"])


@lru_cache(maxsize=4096)
def lookup(kernel: str, itemsize: int, tokens: int, skipping: bool) -> tuple[Config, ...]:
    """Return the rows with the lowest limit that admits `tokens`: one, unless they skip tiles."""
    rows = [
        row
        for row in table()
        if (row.kernel, row.itemsize, row.max_live is not None) == (kernel, itemsize, skipping)
        and (row.max_tokens is None or tokens <= row.max_tokens)
    ]
    limit = min((row.max_tokens for row in rows if row.max_tokens is not None), default=None)
    return tuple(row for row in rows if row.max_tokens == limit)
