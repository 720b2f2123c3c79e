"""Times one of our calls beside its peers, after checking that they all give the same answer.

A round runs every contender once, so a machine that speeds up or slows down treats them alike.
pytest-benchmark times ours; the peers run in its untimed set-up, on the same clock.
"""

import os
import platform
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch

import torchsparse_ext as tsx

SHAPES = [(3072, 768), (768, 3072), (4096, 4096)]  # [out_features, in_features]
ALL_THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
THREADS = sorted({1, ALL_THREADS})

FEWEST_ROUNDS, MOST_ROUNDS = 3, 200
FEWEST_CALLS = FEWEST_ROUNDS + 1  # the check's call is also the warm-up


@dataclass(frozen=True)
class Work:
    """The least that a call must do: bytes to move, and float32 operations or products of bytes."""

    nbytes: int = 0
    flops: int = 0
    byte_products: int = 0

    def seconds_at_ceiling(self):
        bandwidth, arithmetic = ceilings(torch.get_num_threads())
        integers = self.byte_products and self.byte_products / byte_products_per_second()
        return max(
            self.nbytes / bandwidth, self.flops / arithmetic, integers / torch.get_num_threads()
        )


class Comparison:
    def __init__(self, benchmark):
        self.benchmark = benchmark

    def __call__(
        self,
        table,
        row,
        ours,
        peers,
        *,
        check,
        column=None,
        cold=False,
        pause=False,
        work=None,
        facts=None,
        seconds=0.5,
    ):
        """Records how much faster `ours` is than each of `peers`, a dict of names and callables.

        Cases with the same `table`, `row` and `column` make one cell, their geometric mean.
        `check(name, our answer, its answer)` is called for every peer, and must raise if they
        disagree. `cold` empties the caches before every call. `pause` first lets every
        thread pool fall asleep, for a peer that has its own. `work` adds the share of the
        machine's ceiling, and `facts` further columns, as given. Rounds fill about `seconds`.
        """

        def prepare():
            if cold:
                empty_caches()
            if pause:
                time.sleep(0.02)

        start = time.perf_counter()
        answers = [(prepare(), call())[1] for call in (ours, *peers.values())]
        rounds = int(seconds / (time.perf_counter() - start))
        for name, theirs in zip(peers, answers[1:], strict=True):
            check(name, answers[0], theirs)
        answers = theirs = None

        samples = {name: [] for name in peers}

        def run_peers():
            for name, peer in peers.items():
                prepare()
                samples[name].append(seconds_of(peer))
            prepare()

        self.benchmark.group = table
        self.benchmark.pedantic(
            lambda: ours() is None,  # frees the answer inside the timing, as `seconds_of` does
            setup=run_peers,
            rounds=min(max(rounds, FEWEST_ROUNDS), MOST_ROUNDS),
        )
        self.benchmark.extra_info.update(
            row=row,
            column=column,
            threads=torch.get_num_threads(),
            cold=cold,
            peers={name: statistics.median(times) for name, times in samples.items()},
            peer_samples=samples,
            seconds_at_ceiling=work and work.seconds_at_ceiling(),
            facts=facts or {},
        )


def seconds_of(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@cache
def _ballast():
    return torch.ones(64 << 20)  # 256 MB


def empty_caches():
    _ballast().sum()


@cache
def memory_bandwidth(threads):
    """The bytes a second that memory delivers, once torch has been set to `threads`."""
    return _ballast().nbytes / min(seconds_of(empty_caches) for _ in range(10))


@cache
def ceilings(threads):
    """The bytes a second that memory delivers, and torch's best float32 operations a second."""
    square = torch.randn(2048, 2048)
    products = [partial(torch.mm, square, square, out=torch.empty_like(square))]
    if torch.backends.mkldnn.is_available():  # on AMD's processors it is well ahead of MKL
        products.append(partial(torch.nn.functional.linear, *[square.to_mkldnn()] * 2))
    multiplying = min(seconds_of(product) for product in products * 4)
    return memory_bandwidth(threads), 2 * 2048**3 / multiplying


@cache
def byte_products_per_second():
    """What one core's multipliers can do, measured by a program compiled for this processor."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("byte_products.cpp"), Path(folder, "program")
        flags = ["-std=c++17", "-O2", "-march=native", "-w"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        return float(subprocess.check_output([program]))


def equal(name, ours, theirs):
    assert torch.equal(ours, torch.as_tensor(theirs)), f"{name} gives another answer"


def within(tolerance):
    """A check on the size of the difference, relative to the size of the peer's answer."""

    def check(name, ours, theirs):
        theirs = torch.as_tensor(theirs).double()
        error = float((ours.double() - theirs).norm() / theirs.norm())
        limit = tolerance[name] if isinstance(tolerance, dict) else tolerance
        assert error <= limit, f"{name} differs by {error:.2g}, more than {limit}"

    return check


def plural(count, noun):
    return f"{count:,} {noun}" + "s" * (count != 1)


def describe_machine(processor):
    native = tsx.backend_info()["backends"]["native"]
    kernels = f"{native['isa']} kernels" if native["available"] else "no native kernels"
    device = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return (
        f"{processor}, {ALL_THREADS} cores{device}, {kernels}, "
        f"torch {torch.__version__}, Python {platform.python_version()}"
    )
