"""Under DDP, all ranks start calibration again when the block cache fails on one of them."""

from functools import partial

import pytest
import torch

import torchsparse_ext as tsx
from tests.calibration.helpers import inputs
from tests.calibration.test_block_cache import OddStack
from tests.distributed import runs


@pytest.mark.ranks(2)
@pytest.mark.parametrize("quirk", ["attribute", "reordered", "odd skip"])
def test_a_batch_that_defeats_the_cache_on_one_rank_still_counts(world, quirk):
    rules, build = [tsx.Prune("up|down", 0.5, criterion="sparsegpt")], partial(OddStack, quirk)
    run, alone = runs.start(rules, world, "ddp", build), runs.start(rules, build=build)
    alone.model.load_state_dict(run.model.module.state_dict())
    batches = [{"x": inputs(128, seed=seed), "is_odd": seed == 4} for seed in range(6)]
    run.compressor.calibrate(batches[3 * world.rank : 3 * world.rank + 3])
    alone.compressor.calibrate(batches)
    world.assert_all_hold(runs.state(run.model))
    torch.testing.assert_close(runs.masks(run.model), runs.masks(alone.model), rtol=0, atol=0)
