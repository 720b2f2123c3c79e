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
    """Time `packed` against `peers`, which each build a callable from the dense layer."""
    copies, x = COPIES if tokens == 1 else 1, torch.randn(tokens, packed.in_features)
    own_x, dense = x.to(dtype), [packed.to_dense() for _ in range(copies)]
    ours = [copy.deepcopy(packed).to(dtype) for _ in range(copies)]
    others = {"dense": dense} | {name: list(map(make, dense)) for name, make in dict(peers).items()}
    weight = ours[0].packed_weight
    nbytes, products = copies * weight.data.nbytes, copies * tokens * weight.nonzeros
    work = Work(nbytes, 0, products) if packed.activation_quantizer else Work(nbytes, 2 * products)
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
            work=work,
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


INTEGER_WEIGHTS = {
    "90% sparse int4": (0.9, 4, 256),
    "70% sparse int4": (0.7, 4, 256),
    "90% sparse int8": (0.9, 8, None),
    "unpruned int4, groups of 32": (0, 4, 32),
    "unpruned, 7 bits": (0, 7, None),
    "unpruned, 8 bits": (0, 8, None),
}


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
@pytest.mark.parametrize("row", INTEGER_WEIGHTS)
def bench_integer_products(compare, row, shape, tokens):
    sparsity, bits, group_size = INTEGER_WEIGHTS[row]
    packed = random_layer(shape, sparsity, bits, group_size=group_size, activations=True)
    peers = {"torch dynamic int8": with_dynamic_int8}
    run(
        compare,
        "Integer products",
        row,
        packed,
        tokens,
        peers,
        {"dense": 0.02, "torch dynamic int8": 0.05},
    )


@pytest.mark.parametrize("tokens", [2, 3, 4, 5, 8, 9, 17, 33, 64])
@pytest.mark.parametrize("row", ["50% sparse float32", "70% sparse int4", "the same, int8 inputs"])
def bench_few_tokens(compare, row, tokens):
    settings, activations = (0.5, None) if "50" in row else (0.7, 4), "int8" in row
    packed = random_layer(SHAPES[0], *settings, activations=activations)
    run(compare, "Few tokens", row, packed, tokens, {}, 0.02 if activations else 1e-5)
