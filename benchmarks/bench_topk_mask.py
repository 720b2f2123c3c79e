"""Times the computation of masks that keep the largest magnitudes."""

import numpy as np
import pytest
import torch

from torchsparse_ext import ops

from .harness import ALL_THREADS, SHAPES, Work


def by_torch(scores, k):
    kept = scores.abs().topk(k, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, kept, True)


def by_numpy(scores, k):
    """Return the mask by NumPy, which keeps more than `k` if values at the threshold are equal."""
    magnitudes = np.abs(scores.numpy())
    place = magnitudes.shape[-1] - k
    return torch.from_numpy(magnitudes >= np.partition(magnitudes, place)[..., place, None])


def run(compare, row, scores, k, ours, with_numpy=True):
    def keeps_the_same_magnitudes(name, mask, theirs):
        """Check that the masks differ only among equal magnitudes at the threshold."""
        magnitudes = scores.abs()
        threshold = magnitudes.masked_fill(~mask, torch.inf).amin(-1, keepdim=True)
        assert (mask.sum(-1) == k).all()
        assert ((mask == theirs) | (magnitudes == threshold)).all(), name

    peers = {"torch.topk + scatter": lambda: by_torch(scores, k)}
    if with_numpy:
        peers["numpy.partition + compare"] = lambda: by_numpy(scores, k)
    work = Work(nbytes=scores.nbytes + scores.numel())
    compare("Top-k masks", row, ours, peers, check=keeps_the_same_magnitudes, work=work)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("before", "sparsity", "threads"),
    [(0, 0.5, 1), (0, 0.9, 1), (0.88, 0.9, 1), (0, 0.9, ALL_THREADS)],
)
def bench_whole_tensor(compare, shape, before, sparsity, threads):
    torch.set_num_threads(threads)
    scores = torch.randn(shape).flatten()
    scores *= ops.topk_mask(scores, round((1 - before) * len(scores)), absolute=True)
    k = round((1 - sparsity) * len(scores))
    row = f"Whole tensor to {sparsity:.0%}" + (f", {before:.0%} pruned already" if before else "")
    row += f", {threads} threads" if threads > 1 else ""
    run(compare, row, scores, k, lambda: ops.topk_mask(scores, k, absolute=True))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("sparsity", [0.5, 0.9])
def bench_per_row(compare, shape, sparsity):
    scores, k = torch.randn(shape), round((1 - sparsity) * shape[1])
    row = f"Each row to {sparsity:.0%}"
    run(compare, row, scores, k, lambda: ops.topk_mask(scores, k, dim=1, absolute=True))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def bench_two_of_four(compare, shape):
    scores = torch.randn(shape).view(-1, 4)
    run(compare, "2:4", scores, 2, lambda: ops.nm_mask(scores, 2, 4, absolute=True), False)
