"""`PackedLinear` beside dense float32 and the other ways to run the same weight."""

import warnings
from functools import cache

import pytest
import torch

import torchsparse_ext as tsx

from .harness import SHAPES, THREADS, Work, plural, within

TOKENS = [1, 16, 128, 1024]


@cache
def layers(shape, sparsity, bits, pattern="unstructured"):
    """A packed layer, and a dense one with the same weight."""
    sparse = tsx.SparseLinear(shape[1], shape[0], sparsity=sparsity, pattern=pattern, bits=bits)
    packed = tsx.PackedLinear.from_dense(sparse)
    return packed, packed.to_dense()


def with_csr(dense):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        weight = dense.weight.detach().to_sparse_csr()
    return lambda x: torch.addmm(dense.bias[:, None], weight, x.T).T


def run(compare, table, row, packed, peers, tokens, tolerance=1e-5):
    """One token is timed with its weight in memory, as it is in a model of many layers."""
    weight = packed.packed_weight
    x = torch.randn(tokens, packed.in_features)
    with torch.inference_mode():
        compare(
            table,
            row,
            lambda: packed(x),
            {name: lambda peer=peer: peer(x) for name, peer in peers.items()},
            check=within(tolerance),
            column=plural(tokens, "token"),
            cold=tokens == 1,
            work=Work(nbytes=weight.data.nbytes, flops=2 * tokens * weight.nonzeros),
        )


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("sparsity", [0, 0.5, 0.7, 0.8, 0.9, 0.95])
@pytest.mark.parametrize("threads", THREADS)
def bench_int4(compare, threads, sparsity, shape, tokens):
    torch.set_num_threads(threads)
    packed, dense = layers(shape, sparsity, 4)
    peers = {"dense": dense} | ({"torch CSR": with_csr(dense)} if sparsity == 0.9 else {})
    table = "Packed int4, " + ("1 thread" if threads == 1 else "all threads")
    run(compare, table, f"{sparsity:.0%} sparse", packed, peers, tokens)
