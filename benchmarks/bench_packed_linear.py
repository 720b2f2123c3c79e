"""Times packed layers against dense float32, and against other libraries on the same weight."""

import copy
import warnings
from functools import lru_cache, partial

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx

from . import models, other_libraries
from .harness import SHAPES, THREADS, Work, plural, within

TOKENS = [1, 16, 128, 1024]
ONNXRUNTIME = "onnxruntime MatMulNBits"
RAGGED = [(3001, 771), (777, 3085), (4099, 4001)]

# One token is timed over several copies of a layer after flushing the caches. As in a real model,
# the weights then come from memory while the code stays in cache.
COPIES = 8

every_size = pytest.mark.parametrize(
    ("shape", "tokens"), [(shape, tokens) for shape in SHAPES for tokens in TOKENS], ids=str
)


def pack(layer, sparsity, bits, pattern="unstructured", group_size=128, activations=False):
    rules = [tsx.Prune(nn.Linear, sparsity, pattern=pattern)] * bool(sparsity)
    rules += [tsx.Quantize(nn.Linear, bits, group_size=group_size)] if bits else []
    rules += [tsx.QuantizeActivations(nn.Linear)] * activations
    return tsx.compress(nn.Sequential(layer), rules).pack()[0]


@lru_cache(maxsize=1)
def random_layer(shape, *settings, **options):
    layer = nn.Linear(shape[1], shape[0])
    nn.init.normal_(layer.weight, std=0.02)
    return pack(layer, *settings, **options)


def with_dynamic_int8(dense):
    return other_libraries.dynamic_int8(nn.Sequential(dense))[0]


def call_each(layers, x):
    for layer in layers:
        y = layer(x)
    return y


def run(compare, table, row, packed, tokens, peers=(), tolerance=1e-5, dtype=torch.float32):
    """Time `packed` against `peers`, which each build a callable from the dense layer.

    The fraction of the hardware limit is known only for float32 arithmetic.
    """
    copies, x = COPIES if tokens == 1 else 1, torch.randn(tokens, packed.in_features)
    own_x, dense = x.to(dtype), [packed.to_dense() for _ in range(copies)]
    ours = [copy.deepcopy(packed).to(dtype) for _ in range(copies)]
    others = {"dense": dense} | {name: list(map(make, dense)) for name, make in dict(peers).items()}
    weight = ours[0].packed_weight
    work = Work(copies * weight.data.nbytes, copies * 2 * tokens * weight.nonzeros)
    with torch.inference_mode():
        compare(
            table,
            row,
            partial(call_each, ours, own_x),
            {name: partial(call_each, layers, x) for name, layers in others.items()},
            check=within(tolerance),
            column=plural(tokens, "token"),
            cold=tokens == 1,
            pause=ONNXRUNTIME in others and torch.get_num_threads() > 1,
            work=work if packed.activation_quantizer is None or tokens == 1 else None,
        )


@every_size
@pytest.mark.parametrize("sparsity", [0.5, 0.7, 0.8, 0.9, 0.95])
@pytest.mark.parametrize("threads", THREADS)
def bench_sparse_int4(compare, threads, sparsity, shape, tokens):
    torch.set_num_threads(threads)
    table = "Sparse int4, " + ("1 thread" if threads == 1 else "all threads")
    peers = {"torch CSR": other_libraries.csr_linear} if sparsity == 0.9 else {}
    run(compare, table, f"{sparsity:.0%} sparse", random_layer(shape, sparsity, 4), tokens, peers)


@every_size
@pytest.mark.parametrize("threads", THREADS)
def bench_blocks(compare, threads, shape, tokens):
    torch.set_num_threads(threads)
    table = "Sparse int4, " + ("1 thread" if threads == 1 else "all threads")
    run(compare, table, "90% in 4x1 blocks", random_layer(shape, 0.9, 4, "4x1"), tokens)


@every_size
@pytest.mark.parametrize("sparsity", [0.5, 0.9])
def bench_float_values(compare, sparsity, shape, tokens):
    row = f"{sparsity:.0%} sparse, float32 values"
    run(compare, "Other weights", row, random_layer(shape, sparsity, None), tokens)


@every_size
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def bench_half_precision(compare, dtype, shape, tokens):
    row = f"90% sparse int4, {str(dtype).removeprefix('torch.')} model"
    tolerance = torch.finfo(dtype).eps
    run(compare, "Other weights", row, random_layer(shape, 0.9, 4), tokens, {}, tolerance, dtype)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("shape", RAGGED, ids=str)
def bench_ragged_shapes(compare, shape, tokens):
    row = "90% sparse int4, ragged shapes"
    run(compare, "Other weights", row, random_layer(shape, 0.9, 4), tokens)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("name", ["lin1", "lin2"])
@pytest.mark.parametrize("trained", [False, True])
def bench_real_weights(compare, trained, name, tokens):
    layer = models.distilbert().distilbert.transformer.layer[3].ffn.get_submodule(name)
    if not trained:
        nn.init.normal_(layer.weight)
    row = "DistilBERT's two shapes, " + ("its own weights" if trained else "Gaussian")
    run(compare, "Other weights", row, pack(layer, 0.9, 4), tokens)


@every_size
@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("threads", THREADS)
def bench_dense_int4(compare, threads, activations, shape, tokens):
    torch.set_num_threads(threads)
    row = f"int4, {'int8' if activations else 'float32'} inputs, {plural(threads, 'thread')}"
    packed, peers = random_layer(shape, 0, 4, activations=activations), {}
    if other_libraries.HAS_ONNXRUNTIME:
        peers[ONNXRUNTIME] = lambda _: other_libraries.matmul_nbits(packed, activations)
    else:
        warnings.warn("onnxruntime or onnx is not installed; that peer is left out", stacklevel=1)
    run(compare, "Dense codes", row, packed, tokens, peers, 0.02 if activations else 1e-5)


@every_size
@pytest.mark.parametrize("threads", THREADS)
def bench_dense_int8(compare, threads, shape, tokens):
    torch.set_num_threads(threads)
    packed = random_layer(shape, 0, 8, group_size=None, activations=True)
    row = f"int8, int8 inputs, {plural(threads, 'thread')}"
    peers = {"torch dynamic int8": with_dynamic_int8}
    tolerances = {"dense": 0.02, "torch dynamic int8": 0.05}
    run(compare, "Dense codes", row, packed, tokens, peers, tolerances)
