"""Times packed bfloat16 layers against cuBLAS on their decoded weights."""

import pytest
import torch
import torch.nn.functional as F

import torchsparse_ext as tsx

from ..harness import plural, within
from .timing import DEVICE, Work, random


def run(race, row, tokens, shape, weight_bits, layer_options, **options):
    def make():
        layer = tsx.SparseLinear(*shape[::-1], False, DEVICE, torch.bfloat16, **layer_options)
        packed = tsx.PackedLinear.from_dense(layer)
        return random(tokens, shape[1]), packed, packed.weight

    count = shape[0] * shape[1]
    live = 0.5 if "pattern" in layer_options else 1
    race(
        "GPU packed linear",
        row,
        lambda x, packed, weight: packed(x),
        {"dense cuBLAS": lambda x, packed, weight: F.linear(x, weight)},
        make,
        check=within(2**-7),
        work=Work(count * weight_bits / 8 + 2 * tokens * sum(shape), 2 * tokens * count * live),
        **options,
    )


@pytest.mark.parametrize("tokens", [1, 16, 64, 128, 2048])
@pytest.mark.parametrize("shape", [(4096, 4096), (14336, 4096)], ids=str)
@pytest.mark.parametrize("bits", [4, 8])
def bench_quantized(race, size, bits, shape, tokens):
    row = f"int{bits}, {shape[0]} x {shape[1]}, {plural(tokens, 'token')}"
    target = "2x" if bits == 4 and tokens <= 16 else ""
    sizes = size(tokens), tuple(map(size, shape))
    run(race, row, *sizes, bits + 16 / 128, {"bits": bits}, target=target)


@pytest.mark.parametrize("shape", [(4096, 4096), (14336, 4096)], ids=str)
def bench_from_python(race, size, shape):
    """Time calls without a CUDA graph, so that the launch overhead is included."""
    row = f"int4 from Python, {shape[0]} x {shape[1]}, 1 token"
    run(race, row, 1, tuple(map(size, shape)), 4 + 16 / 128, {"bits": 4}, graph=False)


@pytest.mark.parametrize("tokens", [512, 8192])
def bench_two_of_four(race, size, tokens):
    row, shape = f"2:4 from Python, 8192 x 8192, {plural(tokens, 'token')}", (size(8192),) * 2
    run(race, row, size(tokens), shape, 9, {"pattern": "2:4"}, graph=False)
