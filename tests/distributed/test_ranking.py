"""Top-k across shards is one process's, ties included, and only counts travel."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import torchsparse_ext as tsx
from tests.distributed import runs
from torchsparse_ext.pruning import Magnitude, Pruning, choose_masks, parse_pattern
from torchsparse_ext.pruning.criteria import Movement

SHAPES = [(13, 24), (2, 8), (24, 12), (7, 20)]
PLACEMENTS = [Shard(0), Shard(0), Shard(1), Replicate()]

WEIGHTS = {
    "random": torch.randn,
    "tied": lambda shape: torch.randint(-2, 3, shape).float(),
    "equal": torch.zeros,
    "adjacent": lambda shape: 1 + torch.randint(0, 9, shape) * 2.0**-23,
    "extreme": lambda shape: torch.randn(shape) * 10.0 ** torch.randint(-44, 38, shape),
    "bfloat16": lambda shape: torch.randn(shape, dtype=torch.bfloat16),
    "float64": lambda shape: 1 + torch.randn(shape, dtype=torch.float64) * 1e-12,
}


class Signed(Movement):
    def scores(self, state, weight):
        return weight


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("scope", "values"), [("layer", "tied"), *(("global", v) for v in WEIGHTS)]
)
def test_top_k_across_shards_is_exact(world, scope, values):
    weights = [WEIGHTS[values](shape) for shape in SHAPES]
    shards = [
        distribute_tensor(weight, world.mesh, [placement], src_data_rank=None)
        for weight, placement in zip(weights, PLACEMENTS, strict=True)
    ]
    # A fall in sparsity brings pruned weights back.
    cases = (Magnitude(), "unstructured", (0.7, 0.4, 1.0)), (Signed(), "1x4", (0.0, 0.5))
    for criterion, pattern, sparsities in cases:
        prunings = [Pruning(w, criterion, parse_pattern(pattern), scope) for w in weights]
        for sparsity in sparsities:
            found = choose_masks(list(zip(prunings, shards, strict=True)), sparsity)
            found = [runs.full(mask) for _, mask in found]
            expected = list(choose_masks(list(zip(prunings, weights, strict=True)), sparsity))
            for (pruning, mask), own in zip(expected, found, strict=True):
                assert torch.equal(own, mask)
                pruning.mask.copy_(mask)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("scope", "pools"), [("layer", 4), ("global", 1)])
@pytest.mark.parametrize(("width", "tie_rounds"), [(30, 0), (300, 0), (300, 5)])
def test_an_update_exchanges_only_counts(world, scope, pools, width, tie_rounds):
    """The figures of docs/distributed.md. Weights in bfloat16 tie."""
    dtype = torch.bfloat16 if tie_rounds else torch.float32
    model = nn.Sequential(*(nn.Linear(width, width, dtype=dtype) for _ in range(4)))
    compressor = tsx.compress(model, runs.pruned(scope=scope, schedule=tsx.Schedule(1)))
    runs.fully_shard(model, mesh=world.mesh)
    with runs.traffic() as calls:
        compressor.step()
    assert {name for name, _ in calls} == {"all_reduce"}
    assert len(calls) == 10 + tie_rounds
    assert sum(nbytes for _, nbytes in calls) == 8 + (968 + 120 * tie_rounds) * pools
    with runs.traffic() as calls:
        compressor.step()
    assert not calls


@pytest.mark.ranks(2)
def test_nan_in_one_shard_stops_every_rank(world):
    run = runs.start("magnitude", world, "fsdp")
    if world.rank == 1:
        run.model.head.weight.to_local().detach()[0, 0] = torch.nan
    with pytest.raises(ValueError, match="head: its weight holds NaN"):
        run.optimizer.step()
    assert run.compressor.steps == 0
