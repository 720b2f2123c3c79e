"""The work of each model-level call is linear in the number of layers, counted in Python calls."""

import cProfile
import pstats

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from tests.compat.helpers import Attention, activations, config, pruning, snip, weights
from torchsparse_ext.compat import deepspeed as ds
from torchsparse_ext.compat import modelscope as ms
from torchsparse_ext.compat import torch_ao

LAYERS = ["up", "down"]


def run_deepspeed(*techniques):
    def stages(model):
        whole = config(*techniques)
        yield ds.init_compression(model, whole)
        yield (scheduler := ds.compression_scheduler(model, whole))
        for _ in range(2):
            yield model(torch.tensor([[1, 2]])).sum().backward()
            yield scheduler.step()
        yield ds.redundancy_clean(model, whole)

    return stages


def run_modelscope(model):
    yield ms.convert_sparse_network(model)
    yield ms.update_network_sparsity(model, 0.5)
    yield ms.generate_sparse_model(model)


def run_torch_ao(model):
    linears = [module for module in model.modules() if type(module) is nn.Linear]
    yield [prune.l1_unstructured(linear, "weight", 0.5) for linear in linears]
    yield torch_ao.adopt_masks(model)


def calls_of_each_stage(run, depth):
    stages, counts = run(Attention(depth=depth)), []
    while True:
        with cProfile.Profile() as profile:
            if next(stages, StopIteration) is StopIteration:
                return counts
        counts.append(pstats.Stats(profile).total_calls)


@pytest.mark.parametrize(
    "run",
    [
        run_deepspeed(weights(LAYERS), pruning("sparse", LAYERS), activations(LAYERS)),
        run_deepspeed(weights(LAYERS), pruning("row", ["up"], related=[["down"]])),
        run_deepspeed(snip(dense_ratio=0.5, schedule_offset_end=1)),
        run_modelscope,
        run_torch_ao,
    ],
    ids=["sparse", "rows", "snip_momentum", "modelscope", "torch_ao"],
)
def test_ten_times_the_blocks_make_at_most_twelve_times_the_calls(run):
    calls_of_each_stage(run, 1)  # the first run also imports modules and fills caches
    few, many = calls_of_each_stage(run, 4), calls_of_each_stage(run, 40)
    assert max(large / small for small, large in zip(few, many, strict=True)) <= 12
