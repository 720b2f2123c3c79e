"""With no process group, nothing global is installed; with a later one, DDP still works."""

import copy
import gc
import multiprocessing
import os
import pickle
import sys
from unittest import mock

import pytest
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchsparse_ext as tsx
from tests.distributed import runs
from tests.distributed.ranks import World, run_until_one_fails, start_process_group
from tests.distributed.runs import RECIPES, Net
from tests.distributed.test_ddp import STATIC, batches


def in_fresh_processes(check, *arguments):
    """Run `check` in one new process for each of `arguments`. A failure prints its traceback."""
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=check, args=own) for own in arguments]
    run_until_one_fails(processes)
    assert [process.exitcode for process in processes] == [0] * len(processes)


def global_hooks():
    homes = (nn.modules.module, sys.modules["torch.optim.optimizer"])
    names = [(home, name) for home in homes for name in vars(home) if name.startswith("_global_")]
    return {name: copy.copy(getattr(home, name)) for home, name in names}


def use_in_one_process(path):
    tables = {"start": global_hooks()}
    tsx.SparseLinear(8, 8, sparsity=0.5)
    tables["make"] = global_hooks()
    run = runs.start([*RECIPES["snip"], runs.rounded(), STATIC])
    tables["compress"] = global_hooks()
    copy.deepcopy(run.model)
    tables["copy"] = global_hooks()
    run.compressor.calibrate([runs.tokens(0)])
    run.train()
    tables["train"] = global_hooks()
    tsx.save(run.model, path)
    tsx.load(Net(), path)
    tables["save"] = global_hooks()
    pickle.loads(pickle.dumps(copy.deepcopy(run.model)))(runs.tokens(0))
    tables["pickle"] = global_hooks()
    run.compressor.pack()(runs.tokens(0))
    tables["pack"] = global_hooks()
    assert tables["start"]["_global_module_registration_hooks"] == {}
    assert "_global_optimizer_post_hooks" in tables["start"]
    assert [use for use, hooks in tables.items() if hooks != tables["start"]] == []


def test_with_no_process_group_the_global_hooks_of_torch_are_untouched(tmp_path):
    in_fresh_processes(use_in_one_process, [tmp_path / "model.safetensors"])


def start_before_the_process_group(world, pickled):
    """Make a model as Lightning's ranks do, before the group, and then wrap its parent in DDP."""
    model = nn.Sequential(Net(seed=world.rank))
    if pickled is None:
        compressor = tsx.compress(model[0], [*RECIPES["magnitude"], STATIC])
    else:
        model = pickle.loads(pickled)
        model[0].head.pruning.mask.fill_(bool(world.rank))
    start_process_group(world, world.folder)
    wrapper = DistributedDataParallel(model)
    if pickled is None:
        compressor.calibrate(batches(world, world.rank))
        runs.attached(wrapper, compressor, world.share).train()
    world.assert_all_hold(runs.state(wrapper))
    assert not wrapper.will_sync_module_buffers() and not wrapper.modules_buffers
    dist.barrier()
    os._exit(0)  # without torch's teardown, which is not under test


@pytest.mark.parametrize("made_by", ["compress", "pickle"])
def test_a_model_from_before_the_process_group_is_in_step_and_sends_no_masks(tmp_path, made_by):
    pickled = None
    if made_by == "pickle":
        pickled = pickle.dumps(nn.Sequential(runs.start("magnitude").model))
    ranks = [(World(rank, 2, tmp_path), pickled) for rank in range(2)]
    in_fresh_processes(start_before_the_process_group, *ranks)


@pytest.mark.ranks(2)
def test_nothing_scans_the_heap(world):
    wrapper = runs.ddp(Net(), world)
    scans = dict.fromkeys(["get_objects", "get_referrers"], mock.Mock(side_effect=AssertionError))
    with mock.patch.multiple(gc, **scans):
        compressor = tsx.compress(wrapper.module, RECIPES["magnitude"])
        runs.attached(wrapper, compressor, world.share).train()
    assert "head.pruning.mask" in wrapper.parameters_to_ignore
