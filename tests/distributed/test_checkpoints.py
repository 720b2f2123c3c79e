"""Resuming on other ranks, starting from the meta device, and finishing a sharded model."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

import torchsparse_ext as tsx
from tests import models
from tests.distributed import runs
from tests.distributed.runs import RECIPES, STEPS, WRAPPERS, Net, assert_same_run, outputs, start
from tests.numerics import assert_identical, assert_outputs_close

EVERYTHING = [
    runs.pruned("block", criterion="movement", scope="global"),
    runs.pruned("embed|head", criterion="snip_momentum"),
    runs.rounded(rounding="stochastic", schedule=tsx.Schedule(1, 3)),
]


def on_meta():
    with torch.device("meta"):
        return Net()


def start_on_meta(rules, world, kind):
    model = on_meta()
    compressor = tsx.compress(model, rules, total_steps=STEPS)
    WRAPPERS[kind](model, world).to_empty(device="cpu")
    return runs.attached(model, compressor, *[world.share] * (kind == "fsdp"))


def training_state(run):
    return dict(zip(("model", "optimizer"), get_state_dict(run.model, run.optimizer), strict=True))


def resume(run, path):
    state = training_state(run)
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        run.model,
        run.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
    )
    return run


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("first", "then"), [("fsdp", "fsdp"), ("ddp", "tp")])
def test_a_checkpoint_of_two_ranks_resumes_mid_schedule_on_three(world, first, then):
    pair, path = torch.distributed.new_group([0, 1]), world.folder / f"{first}-{then}"
    if world.rank < 2:
        two = type(world)(world.rank, 2, world.folder, pair)
        run = start(EVERYTHING, two, first).train(range(2))
        dcp.save(training_state(run), checkpoint_id=path, process_group=pair)
    torch.distributed.barrier()
    run = resume(start_on_meta(EVERYTHING, world, then), path)
    assert run.compressor.steps == 2
    alone = start(EVERYTHING)
    alone.model.compression_total_steps.fill_(STEPS)
    assert_same_run(run.train(range(2, STEPS)).model, alone.train().model)


@pytest.mark.ranks(2)
def test_a_checkpoint_with_another_total_is_refused(world):
    dcp.save(
        training_state(start_on_meta(RECIPES["snip"], world, "fsdp")),
        checkpoint_id=world.folder / "total",
    )
    model = Net()
    compressor = tsx.compress(model, RECIPES["snip"], total_steps=9)
    with pytest.raises(ValueError, match="total_steps is 9, but the run being resumed has 4"):
        resume(runs.attached(runs.fsdp(model, world), compressor), world.folder / "total")


@pytest.mark.ranks(2)
def test_asking_for_a_checkpoint_is_no_step(world):
    run = start("snip", world, "fsdp")
    training_state(run)  # which steps a new optimizer, to give it state
    assert run.compressor.steps == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("kind", "by"), [("fsdp", "load"), ("fsdp", "init"), ("tp", "init")])
def test_a_model_from_the_meta_device_is_ranked_once_it_has_weights(world, kind, by):
    run, dense = start_on_meta(EVERYTHING, world, kind), Net().state_dict()
    own = dict(run.model.named_parameters())
    shards = {k: distribute_tensor(v, world.mesh, own[k].placements) for k, v in dense.items()}
    alone = start(EVERYTHING)
    alone.model.compression_total_steps.fill_(STEPS)
    if by == "load":
        run.model.load_state_dict(shards)
        assert_same_run(run.model, alone.model)
    else:
        for key, shard in shards.items():
            own[key].detach().copy_(shard)
    assert_same_run(run.train().model, alone.train().model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_dense_weights_from_the_first_rank_are_ranked_afresh(world, device):
    model = on_meta() if device == "meta" else Net(seed=5)
    tsx.compress(model, RECIPES["global"])
    runs.fsdp(model, world)
    if device == "meta":
        model.to_empty(device="cpu")
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=False)
    set_model_state_dict(model, Net().state_dict() if world.rank == 0 else {}, options=options)
    assert_same_run(model, start("global").model)


@pytest.mark.ranks(3)
def test_random_factors_made_on_the_meta_device_are_one_matrix_on_all_ranks(world):
    torch.manual_seed(world.rank)
    model = on_meta()
    tsx.compress(model, RECIPES["pst"])
    runs.tp(model, world)
    torch.manual_seed(world.rank)
    u = model.to_empty(device="cpu").block.down.pruning.u.to_local().detach()
    assert u.shape == (16, 2) and 0.5 < u.std() < 2
    world.assert_all_hold(u)


@pytest.mark.parametrize("by", ["assign", "load", "resume", "reset"])
def test_the_meta_device_in_one_process(by):
    rules = [
        runs.pruned(scope="global"),
        runs.rounded(),
        tsx.QuantizeActivations("up", static=True),
    ]
    model, alone = on_meta(), Net()
    compressor = tsx.compress(model, rules, total_steps=STEPS)
    assert (compressor.steps, compressor.total_steps) == (0, STEPS)
    with pytest.raises(ValueError, match=r"embed: cannot pack\(\).*meta device.*to_empty"):
        compressor.pack()
    dense = copy.deepcopy(alone.state_dict())
    expected = runs.attached(alone, tsx.compress(alone, rules, total_steps=STEPS))
    if by == "reset":
        model.to_empty(device="cpu")
        torch.manual_seed(0)
        for layer in models.training_layers(model).values():
            layer.reset_parameters()
    elif by == "load":
        model.to_empty(device="cpu").load_state_dict(dense)
    elif by == "assign":
        model.load_state_dict(dense, assign=True)
    else:
        model.load_state_dict(copy.deepcopy(expected.train([0]).model.state_dict()), assign=True)
        expected.optimizer.state.clear()
    assert_same_run(runs.attached(model, compressor).train().model, expected.train().model)
    assert not model._forward_pre_hooks


def assert_ordinary(model):
    assert not any(isinstance(tensor, DTensor) for tensor in model.state_dict().values())
    for module in model.modules():
        assert not isinstance(module, FSDPModule)
        assert not module._forward_pre_hooks and not module._forward_hooks
    assert_identical(outputs(copy.deepcopy(model)), outputs(model))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", ["movement", "rows"])
@pytest.mark.parametrize("kind", ["fsdp", "tp"])
def test_pack_leaves_an_ordinary_model_on_every_rank(world, kind, recipe):
    run, alone = start(recipe, world, kind).train(), start(recipe).train()
    before = outputs(run.model)  # which leaves FSDP's root gathered
    assert tsx.report(run.model).sparsity == tsx.report(alone.model).sparsity
    trained = {
        n: runs.full(m.effective_weight()) for n, m in models.training_layers(run.model).items()
    }
    model = run.compressor.pack()
    assert_ordinary(model)
    assert_outputs_close(outputs(model), before)
    for name, weight in trained.items() if recipe != "rows" else ():
        assert_identical(model.get_submodule(name).weight, weight)
    path = world.folder / f"packed-{world.size}-{kind}-{recipe}.safetensors"
    tsx.save(model, path)
    assert_outputs_close(outputs(tsx.load(Net(), path)), outputs(alone.compressor.pack()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["fsdp", "tp"])
def test_finalize_leaves_plain_sharded_layers_that_train_on(world, kind):
    run, alone = start("movement", world, kind).train(), start("movement").train()
    with runs.traffic() as calls:
        model = run.compressor.finalize()
    assert "all_gather" not in dict(calls)
    assert isinstance(model.head, nn.Linear) and isinstance(model.head.weight, DTensor)
    assert not models.training_layers(model)
    alone.compressor.finalize()
    assert_same_run(run.train([9]).model, alone.train([9]).model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["fsdp", "tp"])
def test_shrinking_gathers_the_model(world, kind):
    run, alone = start("rows", world, kind).train(), start("rows").train()
    assert_ordinary(model := run.compressor.finalize(shrink=True))
    assert model.block.up.weight.shape == (24, 16)
    assert_same_run(model, alone.compressor.finalize(shrink=True))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["fsdp", "tp"])
def test_save_writes_one_file_from_the_shards_and_training_goes_on(world, kind):
    run, path = start(EVERYTHING, world, kind).train(range(2)), world.folder / f"{kind}.safetensors"
    outputs(run.model)
    with runs.traffic() as calls:
        tsx.save(run.model, path)
    largest = max(tensor.nbytes for tensor in run.model.state_dict().values())
    assert max(nbytes for _, nbytes in calls) < 1.2 * largest
    alone = start(EVERYTHING).train(range(2))
    assert_same_run(tsx.load(Net(), path), alone.model)
    assert_same_run(run.train(range(2, STEPS)).model, alone.train(range(2, STEPS)).model)

    error = FileNotFoundError if world.rank == 0 else RuntimeError
    with pytest.raises(error, match=r"does not exist|Another rank has failed"):
        tsx.save(run.model, world.folder / "absent" / "model.safetensors")
    with pytest.raises(ValueError, match="load it before fully_shard"):
        tsx.load(WRAPPERS[kind](Net(), world), path)
