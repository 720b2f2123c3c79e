"""DDP: every rank holds the same masks, weights and ranges, and no mask is sent with a batch."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchsparse_ext as tsx
from tests import models
from tests.distributed import runs
from tests.distributed.runs import Net, start
from tests.numerics import assert_outputs_close
from torchsparse_ext.compat import deepspeed, modelscope

STATIC = tsx.QuantizeActivations("up|down", static=True)
CALIBRATED = {
    "wanda": [tsx.Prune("up|down", 0.5, criterion="wanda", scope="row"), STATIC],
    "sparsegpt": [tsx.Prune("up|down", pattern="2:4", criterion="sparsegpt")],
    "refit": [tsx.Prune("up|down", 0.5, criterion=tsx.Refit(iterations=3, weighted=False))],
    "gptq": [tsx.Quantize("up|down", 4, group_size=8, rounding="gptq")],
}


def batches(world, rank=None):
    """As many as the rank's number and one more, so that no two ranks have the same count."""
    ranks = range(world.size) if rank is None else [rank]
    return [runs.tokens(10 * r + i) for r in ranks for i in range(r + 2)]


@pytest.mark.ranks(2)
def test_masks_are_not_broadcast_with_each_batch(world):
    model = Net()
    model.register_buffer("own", torch.zeros(1))
    tsx.compress(model, [*runs.RECIPES["snip"], runs.rounded(), STATIC])
    wrapper = DistributedDataParallel(nn.Sequential(model))  # as Lightning wraps a part of a module
    wrapper(runs.tokens(0))
    assert set(wrapper.named_module_buffers) == {"0.own"}


@pytest.mark.ranks(2)
def test_masks_made_inside_a_wrapper_are_not_broadcast_either(world):
    def build():
        model = Net()
        model.register_buffer("own", torch.zeros(1), persistent=False)  # or DDP looks for none
        return model

    wrapper = runs.ddp(build(), world)
    run = runs.attached(wrapper, tsx.compress(wrapper.module, runs.RECIPES["snip"]), world.share)
    runs.assert_same_run(run.train().model, start("snip").train().model)
    assert set(wrapper.named_module_buffers) == {"own"}


@pytest.mark.ranks(2)
def test_rules_that_need_all_ranks_warn_inside_a_wrapper_and_wait_for_none(world):
    for rules in (runs.RECIPES["movement"], [STATIC], CALIBRATED["sparsegpt"]):
        wrapper = runs.ddp(Net(), world)
        compressor = tsx.compress(wrapper.module, rules)
        wrapper.module(runs.tokens(0))
        with pytest.warns(UserWarning, match="inside a DistributedDataParallel") as caught:
            runs.outputs(wrapper)
        assert [warning.filename for warning in caught] == [runs.__file__]
        runs.outputs(wrapper)  # which would raise a second warning as an error
    tsx.compress(wrapper.module.head, tsx.Prune(nn.Linear, 0.5))  # which needs no other rank
    runs.outputs(wrapper)
    with runs.traffic() as calls:
        compressor.calibrate(batches(world))
    assert not calls


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([runs.Block()])

    def forward(self, x):
        return self.blocks[0](x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_warning_reaches_a_part_that_is_never_called_or_is_compiled(world, compiled):
    model = Stack()
    wrapper = runs.ddp(model, world)
    tsx.compress(model.blocks, [STATIC])
    if compiled:
        model.compile(backend="eager", fullgraph=True)
    with pytest.warns(UserWarning, match="inside a DistributedDataParallel"):
        wrapper(torch.ones(1, 16))


@pytest.mark.ranks(2)
def test_a_model_that_is_wrapped_anew_gets_no_warning_and_shares_its_calibration(world):
    earlier = runs.ddp(Net(), world)
    compressor = tsx.compress(earlier.module, CALIBRATED["wanda"])
    wrapper = runs.ddp(earlier.module, world)
    compressor.calibrate(batches(world, world.rank))
    runs.outputs(wrapper)
    world.assert_all_hold(runs.state(wrapper))
    assert not wrapper.module._forward_pre_hooks and not wrapper.module.block.up._forward_pre_hooks


@pytest.mark.ranks(2)
def test_a_model_that_is_never_wrapped_compiles_whole_and_is_packed_with_no_hooks(world):
    run = start([STATIC])
    run.model.forward = lambda ids: Net.forward(run.model, ids) * len(list(run.model.parameters()))
    torch.compile(run.model, backend="eager", fullgraph=True)(runs.tokens(0))
    assert not any(module._forward_pre_hooks for module in run.compressor.pack().modules())


@pytest.mark.ranks(2)
def test_compat_warns_of_scores_that_a_wrapper_will_not_average(world):
    def prune(model, method):
        shared, groups = {"enabled": True, "method": method}, {"params": {"dense_ratio": 0.5}}
        technique = {"shared_parameters": shared, "different_groups": {"all": groups}}
        deepspeed.init_compression(model, {"compression_training": {"sparse_pruning": technique}})

    for add_scores in (partial(prune, method="topk"), modelscope.convert_sparse_network):
        with pytest.warns(UserWarning, match="DistributedDataParallel will not average"):
            add_scores(DistributedDataParallel(models.mlp()))
        wrapper = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8)))
        add_scores(wrapper.module)
        with pytest.warns(UserWarning, match="DistributedDataParallel will not average"):
            wrapper(torch.ones(1, 8))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*DistributedDataParallel")
        prune(DistributedDataParallel(models.mlp()), "l1")
        prune(models.mlp(), "topk")


@pytest.mark.ranks(2)
def test_one_rank_may_evaluate_through_the_wrapper(world):
    """As it may with a dense model that has no buffers."""
    run = start([*runs.RECIPES["magnitude"], STATIC], world, "ddp").train()
    assert not run.model.will_sync_module_buffers()
    if world.rank == 0:
        runs.outputs(run.model)
    world.assert_all_hold(runs.state(run.train([9]).model))


@pytest.mark.ranks(2)
def test_ranks_start_from_the_step_of_a_checkpoint_that_only_the_first_has_loaded(world):
    alone, run = start("magnitude").train(range(2)), start("magnitude")
    if world.rank == 0:
        run.model.load_state_dict(alone.model.state_dict())
    wrapper = runs.ddp(run.model, world)
    assert run.compressor.steps == 2
    runs.assert_same_run(wrapper, alone.model)


@pytest.mark.ranks(3)
def test_ranks_that_were_built_apart_start_from_the_first(world):
    run = start("pst", world, "ddp", lambda: Net(seed=world.rank)).train()
    runs.assert_same_run(run.model, start("pst").train().model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_loop_stepped_by_hand_scores_by_the_average_gradient(world, kind):
    model = Net()
    compressor = tsx.compress(model, runs.RECIPES["snip"])
    wrapped = runs.WRAPPERS[kind](model, world)
    run = runs.Run(wrapped, compressor, torch.optim.SGD(model.parameters(), 0.3, 0.5), world.share)
    for step in range(runs.STEPS):
        run.train([step]).compressor.step()
    runs.assert_same_run(model, start("snip").train().model)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("recipe", CALIBRATED)
def test_calibration_counts_the_batches_of_all_ranks(world, recipe):
    run, alone = start(CALIBRATED[recipe], world, "ddp"), start(CALIBRATED[recipe])
    run.compressor.calibrate(batches(world, world.rank))
    alone.compressor.calibrate(batches(world))
    world.assert_all_hold(runs.state(run.model))
    torch.testing.assert_close(runs.masks(run.model), runs.masks(alone.model), rtol=0, atol=0)
    torch.testing.assert_close(runs.state(run.model), runs.state(alone.model), rtol=1e-3, atol=1e-4)


@pytest.mark.ranks(2)
def test_ranks_agree_on_a_weighted_refit_under_global_scope(world):
    rules = [tsx.Prune("up|down", 0.6, criterion=tsx.Refit(iterations=2), scope="global")]
    run = start(rules, world, "ddp")
    run.compressor.calibrate(batches(world, world.rank))
    world.assert_all_hold(runs.state(run.model))
    assert sum(int((~mask).sum()) for mask in runs.masks(run.model).values()) == round(0.6 * 1536)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.second(self.first(x)) if x.sum() > 0 else self.first(self.second(x))


@pytest.mark.ranks(2)
def test_ranks_whose_batches_take_other_routes_end_with_the_first_one_s_result(world):
    run = start([tsx.Prune(".", 0.5, criterion="sparsegpt")], world, "ddp", Routed)
    with pytest.warns(UserWarning, match="only the first rank's data counted"):
        run.compressor.calibrate([torch.rand(32, 8) * (1, -1)[world.rank]])
    world.assert_all_hold(runs.state(run.model))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("bad", [[], [torch.zeros(2, 2)]], ids=["none", "floats"])
def test_a_calibration_that_fails_on_one_rank_is_undone_on_all(world, bad):
    run = start(CALIBRATED["sparsegpt"], world, "ddp")
    before = models.Snapshot(run.model)
    why = "got no batches|indices" if world.rank == 1 else "Another rank has failed"
    with pytest.raises((ValueError, RuntimeError), match=why):
        run.compressor.calibrate(bad if world.rank == 1 else batches(world))
    before.assert_unchanged()
    run.compressor.calibrate(batches(world))


@pytest.mark.ranks(2)
def test_one_rank_may_compress_a_model_of_its_own(world):
    others, dense = start("magnitude", world, "ddp").train(), runs.ddp(Net(), world)
    if world.rank == 0:
        with runs.traffic() as calls:
            run = start([*CALIBRATED["wanda"], runs.rounded()])
            run.compressor.calibrate(batches(world))
            tsx.save(run.train().compressor.pack(), world.folder / "own.safetensors")
            tsx.save(others.compressor.pack(), world.folder / "others.safetensors")
            tsx.compress(dense, tsx.Prune(".", 0.5)).finalize()
        assert not calls


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["fsdp", "tp"])
def test_a_sharded_model_calibrates_its_ranges_but_not_its_weights(world, kind):
    with pytest.raises(ValueError, match=r"block\.up: .*call calibrate\(\) before fully_shard"):
        start(CALIBRATED["wanda"], world, kind).compressor.calibrate(batches(world))
    run, alone = start([STATIC], world, kind), start([STATIC])
    with pytest.raises(ValueError, match="give each as many"):
        run.compressor.calibrate(batches(world, world.rank))
    run.compressor.calibrate([run.share(ids) for ids in batches(world)])
    alone.compressor.calibrate(batches(world))
    assert_outputs_close(runs.state(run.model), runs.state(alone.model))
