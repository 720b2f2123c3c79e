"""DeepSpeed's column- and row-parallel layers, and the `mpu` that they come with."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import torchsparse_ext as tsx
from tests.compat.helpers import technique
from tests.distributed import runs
from tests.numerics import assert_outputs_close
from torchsparse_ext.compat import deepspeed as ds
from torchsparse_ext.compat.deepspeed.basic_layer import (
    ColumnParallelLinear_Compress,
    RowParallelLinear_Compress,
)


class Megatron(nn.Module):
    """The attributes of Megatron's layers. Their own forward must never run."""

    def __init__(self, weight, bias, **options):
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight.clone()), nn.Parameter(bias.clone())
        vars(self).update(options, skip_bias_add=False)


class Column(Megatron):
    pass


class Row(Megatron):
    pass


MPU = SimpleNamespace(
    ColumnParallelLinear=Column,
    RowParallelLinear=Row,
    get_model_parallel_world_size=lambda: dist.get_world_size(),
    get_model_parallel_group=lambda: dist.group.WORLD,
)


class MLP(nn.Module):
    def __init__(self, world, up, down):
        super().__init__()
        self.up = Column(world.share(up.weight), world.share(up.bias), gather_output=False)
        self.down = Row(world.share(down.weight.T).T, down.bias, input_is_parallel=True)

    def forward(self, x):
        return self.down(self.up(x)[0].tanh())[0]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("skip_bias_add", [False, True])
def test_parallel_layers_give_the_outputs_and_gradients_of_whole_ones(world, skip_bias_add):
    dense, x = nn.Linear(12, 18), torch.randn(2, 5, 12, requires_grad=True)
    column = ColumnParallelLinear_Compress(MPU, 12, 18, skip_bias_add=skip_bias_add)
    row = RowParallelLinear_Compress(MPU, 12, 18, skip_bias_add=skip_bias_add)
    expected = F.linear(x, dense.weight, None if skip_bias_add else dense.bias)
    of_x, of_weight = torch.autograd.grad(expected.square().sum(), (x, dense.weight))
    for layer, share in (column, world.share), (row, lambda w: world.share(w.T).T):
        bias = world.share(dense.bias) if layer is column else dense.bias
        layer.load_state_dict({"weight": share(dense.weight), "bias": bias})
        output, returned = layer(x)
        assert returned is (layer.bias if skip_bias_add else None)
        assert_outputs_close(output, expected)
        found = torch.autograd.grad(output.square().sum(), (x, layer.weight))
        assert_outputs_close(found, (of_x, share(of_weight)))


@pytest.mark.ranks(3)
def test_sizes_must_divide_by_the_ranks(world):
    with pytest.raises(AssertionError, match="output_size must be divisible by the 3"):
        ColumnParallelLinear_Compress(MPU, 12, 16)
    with pytest.raises(AssertionError, match="input_size must be divisible by the 3"):
        RowParallelLinear_Compress(MPU, 16, 12)


@pytest.mark.ranks(2, 3)
def test_init_compression_prunes_and_quantizes_each_shard_on_its_own(world):
    up, down, x = nn.Linear(8, 24), nn.Linear(24, 8), torch.randn(5, 8)
    config = technique("sparse_pruning", ["up", "down"], {"dense_ratio": 0.25}, method="l1")
    bits = {"start_bits": 4, "target_bits": 4}
    config |= technique("weight_quantization", ["up"], bits, quantize_weight_in_forward=True)
    config, model = {"compression_training": config}, MLP(world, up, down)
    weight = model.up.weight
    ds.compression_scheduler(ds.init_compression(model, config, mpu=MPU), config).step()
    assert type(model.up) is ColumnParallelLinear_Compress and model.up.weight is weight
    assert type(model.down) is RowParallelLinear_Compress

    def compressed(shard, is_rounded):
        mask = tsx.ops.topk_mask(shard, shard.numel() // 4, absolute=True)
        return mask * (ds.SymQuantizer.apply(shard, 4) if is_rounded else shard)

    first = torch.cat([compressed(shard, True) for shard in up.weight.chunk(world.size)])
    second = torch.cat([compressed(shard, False) for shard in down.weight.chunk(world.size, 1)], 1)
    expected = F.linear(F.linear(x, first, up.bias).tanh(), second, down.bias)
    assert_outputs_close(model(x), expected)
    with pytest.raises(ValueError, match=r"up: cannot pack\(\).*redundancy_clean"):
        tsx.pack(model)
    assert_outputs_close(ds.redundancy_clean(model, config, mpu=MPU)(x), expected)
    assert int(model.down.weight.count_nonzero()) == 48 // world.size


@pytest.mark.ranks(2)
def test_pruned_rows_shrink_each_shard_with_its_related_layer(world):
    config = technique("row_pruning", ["up"], {"dense_ratio": 0.5}, [["down"]], method="topk")
    config, x = {"compression_training": config}, torch.randn(5, 8)
    model = ds.init_compression(MLP(world, nn.Linear(8, 24), nn.Linear(24, 8)), config, mpu=MPU)
    ds.compression_scheduler(model, config).step()
    (before := model(x)).sum().backward()
    assert model.up.row_mask_scores.grad.any()
    ds.redundancy_clean(model, config, mpu=MPU)
    assert (model.up.weight.shape, model.down.weight.shape) == ((6, 8), (8, 6))
    assert_outputs_close(model(x), before)


@pytest.mark.ranks(2)
def test_fsdp_is_refused_for_layers_that_deepspeed_s_config_made(world):
    config = technique("sparse_pruning", ["up"], {"dense_ratio": 0.25}, method="l1")
    model = ds.init_compression(runs.Net(), {"compression_training": config})
    with pytest.raises(ValueError, match=r"init_compression cannot be sharded.*use DDP"):
        runs.fsdp(model, world)
