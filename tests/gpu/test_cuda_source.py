"""The very source that nvcc compiles, run on the CPU through shim/ and under the sanitizers."""

import os
import platform
import shutil
import struct
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.numerics import DTYPES
from tests.ops.test_topk_mask import DISTRIBUTIONS
from torchsparse_ext import backends
from torchsparse_ext.backends.native.extension import DTYPE_CODES

SHIM = Path(__file__).with_name("shim")
CSRC = Path(__file__).parents[2] / "csrc"
SANITIZERS = {"address": "address,undefined", "thread": "thread"}
BARRIERS = [
    f"{path.name}:{number}"
    for path in sorted(CSRC.glob("cuda/*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "__syncthreads()" in line
]

pytestmark = pytest.mark.xdist_group("shim")  # so that one worker builds it


class Request(NamedTuple):
    scores: torch.Tensor
    k: int
    absolute: bool = False
    prefer: torch.Tensor | None = None
    multiprocessors: int = 2
    misalignment: int = 0

    def encode(self):
        header = (DTYPE_CODES[self.scores.dtype], *self.scores.shape, self.k, self.absolute)
        header += (self.prefer is not None, self.multiprocessors, self.misalignment)
        arrays = [t.view(torch.uint8).numpy() for t in (self.scores, self.prefer) if t is not None]
        return struct.pack("8q", *header) + b"".join(array.tobytes() for array in arrays)

    def on_the_cpu(self):
        return backends.run("topk_mask", self.scores.device, *self[:4])


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Runs requests under a sanitizer, which is built on first use."""
    if platform.system() != "Linux" or not shutil.which("g++"):
        pytest.skip("the shim needs Linux and g++")
    folder = tmp_path_factory.mktemp("shim")
    compiler = ["g++", "-std=c++17", "-O1", "-g1", "-fno-strict-aliasing", f"-I{SHIM}", f"-I{CSRC}"]
    subprocess.run([*compiler, "-c", SHIM / "scheduler.cpp"], cwd=folder, check=True)
    # ThreadSanitizer's fixed memory map collides with the widest address randomization.
    fixed = ["setarch", platform.machine(), "-R"]
    if not shutil.which("setarch") or subprocess.run([*fixed, "true"]).returncode:
        fixed = []

    @cache
    def build(sanitizer):
        command = [*compiler, f"-fsanitize={SANITIZERS[sanitizer]}", "-fno-sanitize-recover=all"]
        probe = [*command, "-xc++", "-", "-o", "probe"]
        if subprocess.run(probe, input=b"int main() {}", cwd=folder).returncode:
            pytest.skip(f"g++ lacks the runtime of the {sanitizer} sanitizer")
        sources = ["scheduler.o", SHIM / "main.cpp", "-xc++", CSRC / "cuda/topk_mask.cu"]
        subprocess.run([*command, *sources, "-o", sanitizer], cwd=folder, check=True)
        return folder / sanitizer

    def run(sanitizer, requests, **variables):
        options = {"TSAN_OPTIONS": "halt_on_error=1 symbolize=0", "ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.run(
            [*fixed, build(sanitizer)],
            input=b"".join(request.encode() for request in requests),
            env=os.environ | options | variables,
            capture_output=True,
            timeout=300,
        )

    return run


def assert_equal_to_the_cpu(result, requests):
    assert result.returncode == 0, result.stderr.decode()
    position = 0
    for request in requests:
        expected = request.on_the_cpu().numpy().tobytes()
        same = result.stdout[position : position + len(expected)] == expected
        assert same, f"{list(request.scores.shape)}, {request[1:]}"
        position += len(expected)
    assert position == len(result.stdout)


def scores(distribution, rows, cols, dtype=torch.float32):
    return DISTRIBUTIONS[distribution](rows * cols).view(rows, cols).to(dtype)


# Either side of every change of kernel, with ragged packs, tiles and segments.
SHAPES = [(700, 2), (999, 3), (531, 4), (300, 8), (70, 50), (19, 128), (3, 129), (2, 4101)]
SHAPES += [(1, 32_768), (1, 32_769), (2, 41_003)]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_masks_equal_the_cpus_and_stay_in_bounds(run, dtype, distribution):
    requests = []
    for rows, cols in SHAPES:
        x, prefer = scores(distribution, rows, cols, dtype), torch.rand(rows, cols) < 0.4
        requests += [
            Request(x, cols // 2),
            Request(x, 1, absolute=True, misalignment=3),
            Request(x, cols - 1, multiprocessors=1, misalignment=4),
            Request(x, (cols + 1) * 3 // 5, absolute=True, prefer=prefer),
        ]
    assert_equal_to_the_cpu(run("address", requests), requests)


def test_nothing_and_everything(run):
    requests = [Request(torch.randn(3, 50), k) for k in (0, 50)]
    requests += [Request(torch.randn(0, 8), 2), Request(torch.randn(3, 0), 0)]
    assert_equal_to_the_cpu(run("address", requests), requests)


def test_more_segments_than_threads(run):
    x = scores("few values", 1, 260 * 8192, torch.bfloat16)
    k = int((x >= 0).sum()) - 100  # the ties run out in the last segment
    requests = [Request(x, k, multiprocessors=132)]
    assert_equal_to_the_cpu(run("address", requests), requests)


def one_of_each_kernel():
    shapes = [(600, 4), (70, 50), (2, 4101), (1, 32_769)]
    return [Request(scores("few values", *shape), shape[1] // 2) for shape in shapes]


def test_no_block_has_a_race(run):
    requests = one_of_each_kernel()
    requests += [r._replace(scores=torch.randn_like(r.scores).half()) for r in requests]
    assert_equal_to_the_cpu(run("thread", requests), requests)


@pytest.mark.parametrize("barrier", BARRIERS)
def test_removing_any_barrier_is_caught(run, barrier):
    result = run("thread", one_of_each_kernel(), SHIM_SKIP_BARRIER=barrier)
    assert b"ThreadSanitizer: data race" in result.stderr


def test_every_failed_call_is_reported(run):
    requests = [Request(torch.randn(1, 40_000).half(), k) for k in (0, 5)]
    # Two calls check the device, two fill a mask, and seven select in segments.
    results = [run("address", requests, SHIM_FAIL_CALL=str(call)) for call in range(12)]
    assert [result.returncode for result in results] == [2] * 11 + [0]
    assert all(result.stderr.endswith(b": planted error\n") for result in results[:11])
