"""Runs GPU calls in a way that the CPU's clock can time.

One call may be shorter than its launch or synchronization, so many calls are captured in one CUDA
graph. They cycle through copies of the operands that together exceed the L2 cache.
"""

import gc
import statistics
import time
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice

import torch

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
HAS_GPU = DEVICE == "cuda" and torch.cuda.get_device_name() != "mock"  # see tests/gpu/mock


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def block_mask(shape, block, sparsity):
    """Return a mask in which exactly the fraction `sparsity` of the `block` tiles is pruned."""
    rows, cols = shape[0] // block[0], shape[1] // block[1]
    kept = torch.randperm(rows * cols, device=DEVICE).view(rows, cols) >= sparsity * rows * cols
    return kept.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)


def copies(make, nbytes):
    """Return enough results of `make` that a call never finds its `nbytes` in the cache."""
    cached = torch.cuda.get_device_properties(DEVICE).L2_cache_size if HAS_GPU else 0
    return [make() for _ in range(1 + 2 * cached // nbytes)]


def repeated(function, operands, calls, graph=True):
    """Return a function that makes `calls` calls, waits for them and returns the last result."""

    def queue():
        for arguments in islice(cycle(operands), calls):
            answer = function(*arguments)
        return answer

    if not HAS_GPU:
        return queue
    for arguments in operands:  # compile and synchronize now, which a capture cannot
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
        # Some torch releases free a stream's cuBLAS workspace with any one of its graphs.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            answer = queue()
    finally:
        gc.enable()

    def replay():
        graph.replay()
        return answer

    return replay


def seconds(function, operands, calls=20):
    """Return the median time of one call."""
    run, samples = repeated(function, operands, calls), []
    for _ in range(7):
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) / calls


@cache
def ceilings():
    """Return a copy's bytes per second (read plus written), and cuBLAS's operations per second."""
    source, square = random(2**28), random(8192, 8192)
    copying = seconds(torch.Tensor.copy_, [(torch.empty_like(source), source)])
    return 2 * source.nbytes / copying, 2 * 8192**3 / seconds(torch.mm, [(square, square)], 5)


@dataclass(frozen=True)
class Work:
    """The minimum work of a call: bytes read and written, and operations on non-zeros."""

    nbytes: float
    flops: float = 0

    def seconds_at_ceiling(self):
        bandwidth, arithmetic = ceilings()
        return max(self.nbytes / bandwidth, self.flops / arithmetic)
