"""Several ranks train as one process does."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import torchsparse_ext as tsx
from tests import models
from tests.distributed import runs
from tests.distributed.runs import RECIPES, WRAPPERS, Net, assert_same_run, full, fully_shard, start
from torchsparse_ext.distributed import Sharding
from torchsparse_ext.nn.kinds.linear import Conv1D


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("kind", WRAPPERS)
def test_ranks_end_with_the_masks_and_outputs_of_one_process(world, kind):
    run, alone = start("magnitude", world, kind).train(), start("magnitude").train()
    torch.testing.assert_close(runs.masks(run.model), runs.masks(alone.model), rtol=0, atol=0)
    assert_same_run(run.model, alone.model)
    world.assert_all_hold(runs.state(run.model))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("recipe", list(RECIPES)[1:])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_ranks_match_one_process_under_every_criterion_pattern_and_scope(world, kind, recipe):
    run = start(recipe, world, kind).train()
    assert_same_run(run.model, start(recipe).train().model)
    if kind == "ddp":
        world.assert_all_hold(runs.state(run.model))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("second", "recipe"), [("tp", "movement"), ("replicas", "pst")])
def test_a_mesh_of_two_dimensions(world, second, recipe):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    model = Net()
    compressor = tsx.compress(model, RECIPES[recipe])
    if second == "tp":
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model.block, mesh["inner"], plan)
        runs.fsdp(model, world, mesh["outer"])
    else:
        runs.fsdp(model, world, mesh)
    runs.attached(model, compressor, lambda ids: ids.chunk(2)[world.rank // 2]).train()
    alone = start(recipe).train()
    assert_same_run(model, alone.model)
    runs.assert_outputs_close(
        runs.outputs(compressor.pack()), runs.outputs(alone.compressor.pack())
    )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["fsdp", "tp"])
def test_masks_and_scores_are_sharded_like_their_weights(world, kind):
    rules = [
        runs.pruned("up|embed", criterion="movement"),
        runs.pruned("down", criterion="snip_momentum"),
    ]
    model = start(rules, world, kind).train(range(1)).model
    for layer in models.training_layers(model).values():
        for tensor in (layer.pruning.mask, layer.pruning.scores, layer.mask):
            assert isinstance(tensor, DTensor) and tensor.placements == layer.weight.placements
            assert tensor.to_local().untyped_storage().nbytes() < tensor.nbytes / 2


@pytest.mark.ranks(2)
def test_fsdp_frees_a_gathered_mask_between_forward_and_backward(world):
    model, seen = start("magnitude", world, "fsdp").model, []
    model.block.up.register_forward_hook(lambda layer, *_: seen.append(layer.pruning.mask))
    with runs.traffic() as calls:
        loss = model(runs.tokens(0)).sum()
    assert seen[0].shape == (48, 16) and seen[0].untyped_storage().nbytes() == 0
    weights = sum(layer.weight.numel() for layer in models.training_layers(model).values())
    assert sum(nbytes for _, nbytes in calls) == pytest.approx(weights / 8, rel=0.05)
    loss.backward()
    assert seen[0].untyped_storage().nbytes() == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["fsdp", "tp"])
def test_compressing_a_model_that_is_sharded_already(world, kind):
    recipe = "movement" if kind == "tp" else "magnitude"
    model = WRAPPERS[kind](Net(), world)
    compressor = tsx.compress(model, RECIPES[recipe])
    runs.attached(model, compressor, *[world.share] * (kind == "fsdp")).train()
    assert_same_run(model, start(recipe).train().model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_scores_that_a_wrapper_would_miss_are_refused(world, kind):
    model = WRAPPERS[kind](Net(), world)
    with pytest.raises(ValueError, match=r"embed: Prune.*call compress\(\) before"):
        tsx.compress(model, RECIPES["movement"])
    assert not models.training_layers(model)


@pytest.mark.ranks(2)
def test_tensor_parallel_takes_the_masks_of_the_rank_whose_weights_it_takes(world):
    run = start("pst", world, "tp", lambda: Net(seed=world.rank)).train()
    assert_same_run(run.model, start("pst").train().model)


def test_a_mask_on_the_cpu_is_sent_from_the_device_of_the_mesh():
    """Tensor parallel moves a weight there itself. The meta device stands in for a GPU."""
    layer, mesh = tsx.SparseLinear(8, 8, sparsity=0.5), mock.Mock(device_type="meta")
    sharding = Sharding(layer.weight.shape, mesh, (Shard(0),))
    with (
        mock.patch.object(dist, "get_global_rank"),
        mock.patch.object(dist, "broadcast", side_effect=InterruptedError) as broadcast,
        pytest.raises(InterruptedError),
    ):
        layer.pruning.match_sharding_(sharding, from_first_rank=True)
    assert broadcast.call_args.args[0].is_meta


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("recipe", "group_size"), [("global", 12), ("rows", 8)])
def test_groups_across_the_edge_of_a_shard_are_right_and_warned_of(world, recipe, group_size):
    rules = [*RECIPES[recipe], runs.rounded(group_size=group_size)]
    with pytest.warns(UserWarning, match=r"in_features=48.*cross the edge.*group_size"):
        assert_same_run(start(rules, world, "tp").train().model, start(rules).train().model)


class Assorted(nn.Module):
    """A tie, attention, a transposed layer, a convolution, and fewer rows than ranks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(runs.VOCAB, 16), nn.Linear(16, runs.VOCAB)
        self.head.weight = self.embed.weight
        self.attention = nn.MultiheadAttention(16, 4, batch_first=True)
        self.transposed, self.conv, self.gate = (
            Conv1D(16, 16),
            nn.Conv2d(16, 16, 1),
            nn.Linear(16, 2),
        )

    def forward(self, ids):
        x = self.embed(ids)
        x = x + checkpoint(self.transposed, self.attention(x, x, x)[0], use_reentrant=False)
        x = x + self.conv(x.mT[..., None])[..., 0].mT
        return self.head(x * self.gate(x).sigmoid().mean(-1, keepdim=True)) / 4


@pytest.mark.ranks(3)
@pytest.mark.parametrize("recipe", ["movement", "heads"])
def test_fsdp_with_every_kind_of_layer(world, recipe):
    heads = [runs.pruned("out_proj", 0.5, pattern="heads", criterion="snip_momentum")]
    heads.append(runs.rounded())
    rules, model = RECIPES.get(recipe, heads), Assorted()
    compressor = tsx.compress(model, rules)
    for module in (model.attention, model.transposed, model):
        fully_shard(module, mesh=world.mesh)
    runs.attached(model, compressor, world.share).train()
    alone = start(rules, build=Assorted).train()
    assert_same_run(model, alone.model)
    runs.assert_outputs_close(
        runs.outputs(compressor.pack()), runs.outputs(alone.compressor.pack())
    )


@pytest.mark.ranks(2)
def test_fsdp_in_mixed_precision_with_a_layer_that_one_rank_skips(world):
    model = nn.Sequential(nn.Linear(16, 16), block := runs.Block())
    block.forward = lambda x: block.down(block.up(x)) if world.rank else x * block.up.weight.sum()
    tsx.compress(model, [tsx.Prune(".", 0.5), tsx.Quantize(".", 4)])
    policy = MixedPrecisionPolicy(torch.bfloat16)
    for module in (block, model):
        fully_shard(module, mesh=world.mesh, mp_policy=policy)
    with torch.inference_mode():
        assert model(torch.randn(3, 16)).dtype == torch.bfloat16
    assert full(block.down.mask).sum() == 48 * 8


@pytest.mark.ranks(2)
def test_a_compiled_block_under_fsdp_sees_new_masks_without_recompiling(world):
    model, graphs = Net(), []
    compressor = tsx.compress(model, RECIPES["magnitude"])
    block = runs.fsdp(model, world).block
    block.forward = torch.compile(
        block.forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    runs.attached(model, compressor, world.share).train()
    assert len(graphs) == 1
    assert_same_run(model, start("magnitude").train().model)


@pytest.mark.ranks(2)
def test_a_tensor_parallel_block_can_be_compiled(world):
    run = start("magnitude", world, "tp")
    run.model.block.compile(backend="eager")
    assert_same_run(run.train().model, start("magnitude").train().model)


@pytest.mark.ranks(3)
def test_a_layer_made_by_hand_is_initialized_and_pruned_in_shards(world):
    layer = fully_shard(tsx.SparseLinear(16, 10, device="meta", sparsity=0.5), mesh=world.mesh)
    layer.to_empty(device="cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's, of random DTensors on a CPU
        layer.reset_parameters()
    assert full(layer.mask).sum() == 80
    kept = tsx.ops.topk_mask(full(layer.weight), 16, absolute=True)
    assert torch.equal(full(layer.prune_(0.9).mask), kept)
