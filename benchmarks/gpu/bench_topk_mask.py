"""Times top-k masks of 8192 x 8192 scores, without a CUDA graph."""

import pytest
import torch

from torchsparse_ext import ops
from torchsparse_ext.formats import DTYPES

from .timing import Work, random


def by_torch(scores, k):
    kept = scores.topk(k, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, kept, True)


@pytest.mark.parametrize(
    ("scope", "sparsity"),
    [("whole tensor", 0.5), ("whole tensor", 0.9), ("each row", 0.5), ("2:4", 0.5)],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def bench_topk_mask(race, size, dtype, scope, sparsity):
    side = size(8192)
    cols = {"whole tensor": side**2, "each row": side, "2:4": 4}[scope]
    scores = random(side**2 // cols, cols, dtype=DTYPES[dtype]).abs()
    k = round((1 - sparsity) * cols)

    def keeps_the_same_scores(name, mask, theirs):
        """Check that the masks differ only among equal scores at the threshold."""
        threshold = scores.masked_fill(~mask, torch.inf).amin(1, keepdim=True)
        assert (mask.sum(1) == k).all() and ((mask == theirs) | (scores == threshold)).all(), name

    race(
        "GPU top-k masks from Python",
        f"{dtype}, {scope}, to {sparsity:.0%}",
        lambda scores: ops.topk_mask(scores, k, dim=1),
        {"torch.topk + scatter": lambda scores: by_torch(scores, k)},
        lambda: (scores.clone(),),
        check=keeps_the_same_scores,
        work=Work(scores.nbytes + scores.numel()),
        target="2x",
        graph=False,
        calls=3,
    )
