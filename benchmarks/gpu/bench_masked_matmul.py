"""Times the forward and both backward matmuls of a masked bfloat16 layer, on default kernels."""

import pytest
import torch
import torch.nn.functional as F

from torchsparse_ext import ops

from ..harness import plural, within
from .timing import Work, block_mask, random

masked_outer = torch.ops.torchsparse_ext.masked_outer

# Ours, masking then cuBLAS, and cuBLAS alone. The weights are already masked, so all agree.
PRODUCTS = {
    "forward": (
        lambda x, grad, weight, mask: ops.masked_matmul(x, weight, mask),
        lambda x, grad, weight, mask: F.linear(x, weight * mask),
        lambda x, grad, weight, mask: F.linear(x, weight),
    ),
    "input gradient": (
        lambda x, grad, weight, mask: ops.masked_matmul(grad, weight.T, mask.T),
        lambda x, grad, weight, mask: grad @ (weight * mask),
        lambda x, grad, weight, mask: grad @ weight,
    ),
    "weight gradient": (
        lambda x, grad, weight, mask: masked_outer(grad, x, mask),
        lambda x, grad, weight, mask: (grad.T @ x).mul_(mask),
        None,
    ),
}


def run(race, table, row, product, tokens, shape, block, sparsity, **options):
    def make():
        mask = block_mask(shape, (block, block), sparsity)
        return random(tokens, shape[1]), random(tokens, shape[0]), random(*shape) * mask, mask

    ours, masking, dense = PRODUCTS[product]
    peers = {"masking + cuBLAS": masking} | ({"dense cuBLAS": dense} if dense else {})
    count, live = shape[0] * shape[1], 1 if block == 1 else 1 - sparsity
    work = Work(count * (1 + 2 * live) + 2 * tokens * sum(shape), 2 * tokens * count * live)
    race(table, row, ours, peers, make, check=within(2**-7), work=work, **options)


@pytest.mark.parametrize(
    ("product", "tokens"),
    [("forward", tokens) for tokens in (1, 16, 64, 128, 256, 1024, 8192)]
    + [(product, tokens) for product in list(PRODUCTS)[1:] for tokens in (16, 128, 4096)],
)
@pytest.mark.parametrize("shape", [(3072, 768), (4096, 4096), (14336, 4096)], ids=str)
def bench_unstructured(race, size, shape, product, tokens):
    row = f"{shape[0]} x {shape[1]}, {product}, {plural(tokens, 'token')}"
    target = "2x masking" if product == "forward" and tokens <= 64 else "0.95x masking"
    sizes = size(tokens), tuple(map(size, shape))
    run(race, "GPU masked matmul", row, product, *sizes, 1, 0.9, target=target)


@pytest.mark.parametrize(("sparsity", "target"), [(0.5, "1.2x dense"), (0.75, "2.4x dense")])
@pytest.mark.parametrize(
    ("block", "product"), [*((128, product) for product in PRODUCTS), (64, "forward")]
)
def bench_blocks(race, size, block, product, sparsity, target):
    row, side = f"{block} x {block} blocks at {sparsity:.0%}, {product}", size(8192)
    target = "" if product == "weight gradient" else target
    sizes = side, (side, side), size(block)
    run(race, "GPU block masks", row, product, *sizes, sparsity, target=target)


@pytest.mark.parametrize("side", [1024, 4096, 8192])
def bench_from_python(race, size, side):
    """Time calls without a CUDA graph, so that the launch overhead is included."""
    row, shape = f"{side} x {side}, 16 tokens", (size(side), size(side))
    run(race, "GPU masked matmul from Python", row, "forward", 16, shape, 1, 0.9, graph=False)
