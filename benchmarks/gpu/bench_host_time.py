"""The host's time for one call of a layer on a GPU, over `nn.Linear`'s. It needs no GPU."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from ..tables import times

TARGETS = {"PackedLinear, int4": "2x", "SparseLinear": "3x", "SparseLinear, with gradients": ""}


@cache
def measured():
    """It takes a process of its own, which may get mock devices."""
    command = [sys.executable, "-m", "benchmarks.gpu.host_calls"]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


@pytest.mark.parametrize("layer", TARGETS)
def bench_host_time(record, layer):
    def facts():
        found = measured()[layer]
        return {
            "Ours": f"{1e6 * found['ours']:.1f} µs",
            "`nn.Linear`": f"{1e6 * found['dense']:.1f} µs",
            "Ratio": times(found["ours"] / found["dense"]),
            "Target": TARGETS[layer],
            "Launches": str(found["launches"] or ""),
        }

    record("GPU host time", layer, facts)
