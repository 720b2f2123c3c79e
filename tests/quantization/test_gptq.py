"""Error-compensated rounding."""

import copy

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.calibration.helpers import BLOCKS, calibrated, error, inputs, text
from torchsparse_ext import Prune, Quantize

FULL_RANGE = {"grid": "full_range"}
GRIDS = [(bits, {}) for bits in (1, 2, 3, 4, 8)]
GRIDS += [(bits, kind) for bits in (2, 4, 8) for kind in ({"symmetric": False}, FULL_RANGE)]
each_rounding = pytest.mark.parametrize("rounding", ["gptq", "refit"])


@each_rounding
@pytest.mark.parametrize(("bits", "kind"), GRIDS, ids=str)
@pytest.mark.parametrize(("group_size", "sparsity"), [(20, 0.0), (None, 0.5), (8, 0.85)])
def test_it_beats_nearest_keeps_the_mask_and_packs_exactly(
    rounding, bits, kind, group_size, sparsity
):
    dense, x = nn.Linear(72, 24), inputs(features=72)
    masked = tsx.compress(copy.deepcopy(dense), Prune("", sparsity)).model
    grid = {"group_size": group_size, **kind}
    rules = [Prune("", sparsity), Quantize("", bits, rounding=rounding, **grid)]
    model = calibrated(dense, rules, x.split(256))
    nearest = tsx.compress(copy.deepcopy(dense), [rules[0], Quantize("", bits, **grid)]).model
    new = inputs(features=72, seed=1)
    has_little_freedom = sparsity > 0.8 or bits == 1
    gain = error(nearest, masked, new) / error(model, masked, new)
    assert gain >= (1 if has_little_freedom else 1.33)

    weight = model.effective_weight().detach()
    assert torch.equal(model.mask, masked.mask)
    fixed_points = (weight == model.weight * model.mask).all(1)
    assert has_little_freedom or fixed_points.float().mean() > 0.8
    assert torch.equal(tsx.pack(model).weight, weight)
    assert tsx.report(model).layers[0].bits == bits


@each_rounding
@pytest.mark.parametrize("kind", [{"symmetric": False}, FULL_RANGE], ids=str)
def test_a_row_of_one_sign_and_a_row_of_zeros_stay_on_their_grid(rounding, kind):
    dense = nn.Linear(48, 3)
    dense.weight.data = dense.weight.data.abs() * torch.tensor([[1.0], [-1.0], [0.0]])
    rule = Quantize("", 8, group_size=16, rounding=rounding, **kind)
    model = calibrated(dense, rule, [inputs()])
    assert torch.equal(model.effective_weight(), model.weight)
    assert error(model, dense, inputs()) < 1e-5


@each_rounding
def test_groups_run_over_the_columns_that_shrinking_leaves(rounding):
    rules = [Prune("0", 0.4, pattern="rows"), Quantize("2", 3, group_size=16, rounding=rounding)]
    model = calibrated(models.mlp(), rules, [inputs()])
    chosen = model[2].weight.detach()[:, model[0].output_pruning.mask]
    assert torch.equal(tsx.pack(model)[2].weight, chosen)


@each_rounding
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tied_head_and_a_lone_embedding_are_rounded_and_reload(rounding, dtype, tmp_path):
    def build():
        return models.gpt2(initializer_range=0.15).to(dtype)

    dense, targets, ids = build(), [BLOCKS, "wte", "wpe"], models.tokens(seed=50, batch=32)
    model = calibrated(dense, Quantize(targets, 3, rounding=rounding), text(6))
    nearest = tsx.compress(copy.deepcopy(dense), Quantize(targets, 3)).model
    assert error(model, dense, ids) < 0.8 * error(nearest, dense, ids)
    expected = {n: m.effective_weight() for n, m in models.training_layers(model).items()}
    reloaded = models.reloaded(tsx.pack(model), build, tmp_path)
    for name, weight in expected.items():
        assert torch.equal(reloaded.get_submodule(name).weight, weight), name


def test_it_refuses_a_blend():
    with pytest.raises(ValueError, match=r"'gptq'.*leave out blend"):
        Quantize("", 4, rounding="gptq", blend=10)
