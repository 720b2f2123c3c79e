"""The ends of the range: small layers, pointwise convolutions, and ten times the size."""

import copy

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from torchsparse_ext import ops

from .harness import equal, within

CALLS = 100


def packed_and_dense(layer, sparsity):
    rules = [tsx.Prune("0", sparsity), tsx.Quantize("0", 4)][not sparsity :]
    packed = tsx.compress(nn.Sequential(layer), rules).pack()[0]
    return packed, packed.to_dense()


@pytest.mark.parametrize("size", [8, 128, 256, 512])
def bench_small_layers(compare, size):
    """At 8 x 8 there is next to no work, so the time is the Python path's."""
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


def ten_times(compare, row, large, parts, check, facts=None):
    peers = {"ten calls at a tenth of the size": parts}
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
        lambda: [ops.topk_mask(own, k, absolute=True) for own in whole.chunk(10)],
        same_magnitudes,
    )


def bench_large_fake_quantize(compare):
    whole = torch.randn(40960, 4096)
    ten_times(
        compare,
        "Fake quantization",
        lambda: ops.fake_quantize(whole, 4, 128),
        lambda: [ops.fake_quantize(own, 4, 128) for own in whole.chunk(10)],
        lambda name, ours, theirs: equal(name, ours, torch.cat(theirs)),
    )


@pytest.mark.parametrize("dim", [0, 1])
def bench_large_packed_linear(compare, dim):
    part, dense = packed_and_dense(nn.Linear(4096, 4096, bias=False), 0.9)
    repeated = dense.weight.detach().repeat(*((10, 1), (1, 10))[dim])
    dense.weight = nn.Parameter(repeated)
    dense.out_features, dense.in_features = repeated.shape
    whole, parts = packed_and_dense(dense, 0)[0], [copy.deepcopy(part) for _ in range(10)]
    x = torch.randn(128, dense.in_features)
    inputs = [own.contiguous() for own in x.chunk(10, 1)] if dim else [x] * 10
    with torch.inference_mode():
        ten_times(
            compare,
            f"Packed linear, 128 tokens, {('outputs', 'inputs')[dim]} x 10",
            lambda: whole(x),
            lambda: [layer(own) for layer, own in zip(parts, inputs, strict=True)],
            lambda name, ours, theirs: within(0.02)(
                name, ours, sum(theirs) if dim else torch.cat(theirs, 1)
            ),
            {"Bytes": f"{tsx.report(whole).nbytes / tsx.report(part).nbytes:.1f}x"},
        )
