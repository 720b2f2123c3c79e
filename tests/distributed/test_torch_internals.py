"""A torch that lacks a private name gives a clear error or warning, before anything changes."""

import re
import sys

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

import torchsparse_ext as tsx
from tests.distributed import runs
from tests.distributed.runs import assert_same_run, start
from tests.numerics import assert_outputs_close


def parameter_groups(model):
    state = model.head._get_fsdp_state()
    return getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]


OWNERS = {
    "_get_fsdp_state": lambda model: FSDPModule,
    "_is_root": lambda model: model.head._get_fsdp_state(),
    "_is_fsdp_managed_module": lambda model: model.head,
    "fsdp_params": lambda model: parameter_groups(model)[0],
    "lazy_init": lambda model: type(parameter_groups(model)[0]),
    "_module_info": lambda model: parameter_groups(model)[0].fsdp_params[0],
    "STATE_KEY": lambda model: sys.modules["torch.distributed._composable.contract"],
    "_module_state_mapping": lambda model: sys.modules["torch.distributed._composable_state"],
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", OWNERS)
def test_a_missing_name_of_fsdp_is_an_error_that_leaves_the_run_able_to_go_on(world, name):
    run = start("movement", world, "fsdp").train(range(2))
    classes = [type(module) for module in run.model.modules()]
    message = rf"torch {re.escape(torch.__version__)} lacks .*{name}.*use torch 2\.8 to"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delattr(OWNERS[name](run.model), name)
        for finish in (run.compressor.pack, run.compressor.finalize):
            with pytest.raises(RuntimeError, match=message):
                finish()
    assert [type(module) for module in run.model.modules()] == classes
    assert_same_run(run.train(range(2, runs.STEPS)).model, start("movement").train().model)


@pytest.mark.ranks(2)
def test_a_missing_name_of_ddp_is_a_warning(world):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delattr(DistributedDataParallel, "_active_ddp_module")
        with pytest.warns(UserWarning, match="_active_ddp_module.*compress before wrapping"):
            run = start("magnitude")
        run.train()
    assert_same_run(run.model, start("magnitude").train().model)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs the replicate() of torch 2.13")
@pytest.mark.ranks(2)
def test_the_check_admits_modules_that_torch_replicates_through_fsdp(world):
    from torch.distributed._composable.replicate_with_fsdp import replicate

    run, alone = start("magnitude").train(), start("magnitude").train()
    replicate(run.model, mesh=world.mesh)
    assert_outputs_close(runs.outputs(run.compressor.pack()), runs.outputs(alone.compressor.pack()))


def grouped(blocks, world):
    """Return a model whose blocks were given to `fully_shard` in one list, and its compressor."""
    model = nn.Sequential(*(runs.Block() for _ in range(blocks)))
    compressor = tsx.compress(model, tsx.Prune(".", 0.5, criterion="movement"))
    torch.distributed.fsdp.fully_shard(list(model), mesh=world.mesh)
    runs.fully_shard(model, mesh=world.mesh)(torch.ones(1, 16)).sum().backward()
    return model, compressor


@pytest.mark.ranks(2)
@pytest.mark.parametrize("finish", ["finalize", "pack"])
def test_finishing_blocks_that_share_one_fsdp_group_takes_linear_work(world, finish):
    x = torch.randn(3, 16)

    def count_calls(blocks):
        model, compressor = grouped(blocks, world)
        before, calls = model(x).detach(), []
        sys.setprofile(lambda frame, event, _: calls.append(event))
        try:
            getattr(compressor, finish)()
        finally:
            sys.setprofile(None)
        assert_outputs_close(model(x).detach(), before)
        return len(calls)

    count_calls(1)  # which does the imports
    assert count_calls(40) < 11 * count_calls(4)
