"""Times one layer's forward and backward pass through autograd, on 640 tokens."""

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx

from .harness import SHAPES, THREADS, Work, plural, within

TOKENS = 640
CASES = {
    "50%": (0.5, "magnitude"),
    "70%": (0.7, "magnitude"),
    "90%": (0.9, "magnitude"),
    "90%, dense weight gradient": (0.9, tsx.Magnitude(regrow=True)),
}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("threads", "case"), [(1, case) for case in CASES] + [(n, "90%") for n in THREADS[1:]]
)
def bench_layer_step(compare, threads, case, shape):
    torch.set_num_threads(threads)
    (sparsity, criterion), (rows, cols) = CASES[case], shape
    sparse, dense = nn.Linear(cols, rows), nn.Linear(cols, rows)
    tsx.compress(nn.Sequential(sparse), [tsx.Prune("0", sparsity, criterion=criterion)])
    dense.load_state_dict({"weight": sparse.effective_weight(), "bias": sparse.bias})
    x, grad = torch.randn(TOKENS, cols, requires_grad=True), torch.randn(TOKENS, rows)

    def step(layer):
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, (x, layer.weight, layer.bias), grad)

    def check(name, ours, theirs):
        if criterion == "magnitude":
            theirs[2].mul_(sparse.mask)
        for own, other in zip(ours, theirs, strict=True):
            within(1e-5)(name, own, other)

    kept = round((1 - sparsity) * rows * cols)
    compare(
        "One layer's training step",
        case,
        lambda: step(sparse),
        {"dense": lambda: step(dense)},
        check=check,
        column=plural(threads, "thread"),
        work=Work(
            flops=2 * TOKENS * (2 * kept + (kept if criterion == "magnitude" else rows * cols))
        ),
    )
