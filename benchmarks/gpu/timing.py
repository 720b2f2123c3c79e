"""Runs calls on a GPU so that a host's clock can time them.

One call may take less time than it takes to launch or to wait for. So many are captured in a CUDA
graph, and they take turns over copies of the operands that together outgrow the L2 cache.
"""

import gc
import statistics
import time
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice

import torch

HAS_GPU = torch.cuda.device_count() > 0
DEVICE = "cuda" if HAS_GPU else "cpu"


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def block_mask(shape, block, sparsity):
    """Exactly that share of the blocks is empty."""
    rows, cols = shape[0] // block[0], shape[1] // block[1]
    kept = torch.randperm(rows * cols, device=DEVICE).view(rows, cols) >= sparsity * rows * cols
    return kept.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)


def copies(make, nbytes):
    """Enough results of `make` that the `nbytes` which a call reads have left the cache."""
    cached = torch.cuda.get_device_properties(DEVICE).L2_cache_size if HAS_GPU else 0
    return [make() for _ in range(1 + 2 * cached // nbytes)]


def repeated(function, operands, calls, graph=True):
    """A callable that makes `calls` calls, waits for them and returns the last one's answer."""

    def queue():
        for arguments in islice(cycle(operands), calls):
            answer = function(*arguments)
        return answer

    if not HAS_GPU:
        return queue
    for arguments in operands:  # compiles, and reads back what a capture could not
        function(*arguments)
    start = _captured(queue) if graph else queue

    def run():
        answer = start()
        torch.cuda.synchronize()
        return answer

    return run


def _captured(queue):
    graph = torch.cuda.CUDAGraph()
    gc.disable()  # collecting an earlier graph would spoil the capture
    try:
        # Graphs of one stream share a cuBLAS workspace, which some torch releases free with any.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            answer = queue()
    finally:
        gc.enable()

    def replay():
        graph.replay()
        return answer

    return replay


def seconds(function, operands, calls=20):
    """The median time of one call."""
    run, samples = repeated(function, operands, calls), []
    for _ in range(7):
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) / calls


@cache
def ceilings():
    """The bytes a second that a copy reads and writes, and cuBLAS's operations a second."""
    source, square = random(2**28), random(8192, 8192)
    copying = seconds(torch.Tensor.copy_, [(torch.empty_like(source), source)])
    return 2 * source.nbytes / copying, 2 * 8192**3 / seconds(torch.mm, [(square, square)], 5)


@dataclass(frozen=True)
class Work:
    """The least that a call must do: bytes to read and write, and operations on non-zeros."""

    nbytes: float
    flops: float = 0

    def seconds_at_ceiling(self):
        bandwidth, arithmetic = ceilings()
        return max(self.nbytes / bandwidth, self.flops / arithmetic)
