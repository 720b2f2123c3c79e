"""Times the edge cases: small layers, pointwise convolutions, and ten times the usual size."""

import copy
import sys
from functools import partial

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from torchsparse_ext import ops

from .harness import equal, within
from .memory import peak_bytes

CALLS = 100


def packed_and_dense(layer, sparsity):
    rules = [tsx.Prune("0", sparsity), tsx.Quantize("0", 4)][not sparsity :]
    packed = tsx.compress(nn.Sequential(layer), rules).pack()[0]
    return packed, packed.to_dense()


@pytest.mark.parametrize("size", [8, 128, 256, 512])
def bench_small_layers(compare, size):
    """At 8 x 8 there is almost no arithmetic, so that size measures the Python overhead."""
    (packed, dense), x = packed_and_dense(nn.Linear(size, size), 0.9), torch.randn(1, size)

    def calls(layer):
        return lambda: torch.cat([layer(x) for _ in range(CALLS)])

    with torch.inference_mode():
        row = f"{CALLS} calls of {size} x {size}, 1 token"
        compare("Small layers", row, calls(packed), {"dense": calls(dense)}, check=within(1e-5))


@pytest.mark.parametrize(
    ("inputs", "outputs", "side"), [(256, 1024, 14), (512, 128, 28), (2048, 512, 7)]
)
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("sparsity", [0, 0.9])
def bench_pointwise_convolution(compare, sparsity, order, inputs, outputs, side):
    packed, dense = packed_and_dense(nn.Conv2d(inputs, outputs, 1), sparsity)
    x = torch.randn(4, inputs, side, side).contiguous(memory_format=order)
    dense = dense.to(memory_format=order)
    with torch.inference_mode():
        compare(
            "Pointwise convolutions",
            f"{sparsity:.0%} sparse int4",
            lambda: packed(x),
            {"dense": lambda: dense(x)},
            check=within(1e-5),
            column="channels last" if order is torch.channels_last else "channels first",
        )


def ten_times(compare, row, large, parts, check):
    """Time one `large` call against ten small `parts`. `check` gets the list of their results."""
    facts = {}
    if sys.platform == "linux":
        parts[0]()  # load its code, so that the code is not counted as memory
        small_mb, large_mb = peak_bytes(parts[0]) / 1e6, peak_bytes(large) / 1e6
        facts["Peak memory"] = f"{large_mb:,.0f} MB, {large_mb / small_mb:.1f}x one such call's"
    peers = {"ten calls at a tenth of the size": lambda: [part() for part in parts]}
    compare("Ten times the size", row, large, peers, check=check, facts=facts, seconds=0)


def bench_large_mask(compare):
    part = torch.randn(4096, 4096)
    whole, k = part.repeat(10, 1), part.numel() // 10

    def same_magnitudes(name, ours, theirs):
        equal(name, whole[ours].abs().unique(), part[theirs[0]].abs().unique())

    ten_times(
        compare,
        "Top-k mask",
        lambda: ops.topk_mask(whole, 10 * k, absolute=True),
        [partial(ops.topk_mask, own, k, absolute=True) for own in whole.chunk(10)],
        same_magnitudes,
    )


def bench_large_fake_quantize(compare):
    whole = torch.randn(40960, 4096)
    ten_times(
        compare,
        "Fake quantization",
        lambda: ops.fake_quantize(whole, 4, 128),
        [partial(ops.fake_quantize, own, 4, 128) for own in whole.chunk(10)],
        lambda name, ours, theirs: equal(name, ours, torch.cat(theirs)),
    )


def one_and_ten(dim):
    """Return a 90% sparse int4 training layer, and that layer repeated ten times along `dim`."""
    part = tsx.SparseLinear(4096, 4096, bias=False, sparsity=0.9, bits=4)
    dense = nn.Linear(1, 1, bias=False)
    dense.weight = nn.Parameter(part.weight.detach().repeat(*((10, 1), (1, 10))[dim]))
    dense.out_features, dense.in_features = dense.weight.shape
    return part, tsx.SparseLinear.from_dense(dense, sparsity=0.9, bits=4)


def bench_large_packing(compare):
    (part, whole), x = one_and_ten(0), torch.randn(4096)
    ten_times(
        compare,
        "Packing",
        lambda: tsx.PackedLinear.from_dense(whole),
        [lambda: tsx.PackedLinear.from_dense(part)] * 10,
        lambda name, ours, theirs: within(0.02)(name, ours(x), torch.cat([f(x) for f in theirs])),
    )


@pytest.mark.parametrize("dim", [0, 1])
def bench_large_packed_linear(compare, dim):
    part, whole = map(tsx.PackedLinear.from_dense, one_and_ten(dim))
    x = torch.randn(128, whole.in_features)
    inputs = [own.contiguous() for own in x.chunk(10, 1)] if dim else [x] * 10
    ten_times(
        compare,
        f"Packed linear, 128 tokens, {('outputs', 'inputs')[dim]} x 10",
        lambda: whole(x),
        [partial(copy.deepcopy(part), own) for own in inputs],
        lambda name, ours, theirs: within(0.02)(
            name, ours, sum(theirs) if dim else torch.cat(theirs, 1)
        ),
    )
