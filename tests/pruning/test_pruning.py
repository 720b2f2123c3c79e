import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.models import pruned_count


def two_layers():
    model = models.mlp(48, 64, 16)
    model[2].weight.data *= 3
    return model


def block_scores(layer, height, width):
    weight = layer.weight.detach().abs()
    return weight.view(len(weight) // height, height, -1, width).sum((1, 3))


@pytest.mark.parametrize("scope", ["layer", "row", "global"])
@pytest.mark.parametrize(("height", "width"), [(1, 1), (4, 1), (2, 8)])
def test_the_lowest_units_of_each_scope_go(scope, height, width):
    model = two_layers()
    pattern = "unstructured" if height == 1 else f"{height}x{width}"
    tsx.compress(model, [tsx.Prune(nn.Linear, 0.7, pattern=pattern, scope=scope)])
    pairs = []
    for layer in (model[0], model[2]):
        blocks = layer.mask.view(len(layer.mask) // height, height, -1, width).sum((1, 3))
        assert set(blocks.unique().tolist()) <= {0, height * width}
        pairs.append((block_scores(layer, height, width), blocks > 0))
    if scope == "row":
        pairs = [row for pair in pairs for row in zip(*pair, strict=True)]
    if scope == "global":
        pairs = [tuple(torch.cat([t.flatten() for t in side]) for side in zip(*pairs, strict=True))]
    for scores, kept in pairs:
        assert (~kept).sum() == round(0.7 * kept.numel())
        assert scores[kept].min() >= scores[~kept].max()


@pytest.mark.parametrize("scope", ["layer", "row", "global"])
def test_a_ramp_to_n_of_m_prunes_the_lowest_candidates_first(scope):
    model, schedule = two_layers(), tsx.Schedule(end=2, curve="linear")
    compressor = tsx.compress(
        model, [tsx.Prune("0", pattern="2:4", scope=scope, schedule=schedule)]
    )
    final = tsx.ops.nm_mask(model[0].weight, 2, 4, absolute=True)
    compressor.step()
    mask, magnitudes = model[0].mask, model[0].weight.abs()
    assert pruned_count(model[0]) == mask.numel() // 4 and mask[final].all()
    rows = slice(0, 1) if scope == "row" else slice(None)
    assert magnitudes[rows][~mask[rows]].max() <= magnitudes[rows][(mask & ~final)[rows]].min()
    compressor.step()
    assert torch.equal(model[0].mask, final)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("prune_first", [True, False])
def test_pruned_weights_are_zero_on_every_grid_in_either_order(prune_first, symmetric):
    layer = nn.Linear(64, 8)
    layer.weight.data += 1
    first, second = map(tsx.Schedule, (0, 1) if prune_first else (1, 0))
    rules = [tsx.Prune(nn.Linear, pattern="2:4", schedule=first)]
    rules += [tsx.Quantize(nn.Linear, 3, symmetric=symmetric, schedule=second)]
    compressor = tsx.compress(layer, rules if prune_first else rules[::-1])
    compressor.step()
    mask = layer.mask
    assert (mask.view(-1, 4).sum(1) == 2).all()
    assert torch.equal(layer.effective_weight() != 0, mask)
    assert torch.equal(compressor.pack().weight != 0, mask)


@pytest.mark.parametrize("scope", ["layer", "row", "global"])
def test_ties_at_the_threshold_prune_exactly_the_number_asked(scope):
    model = two_layers()
    for layer in (model[0], model[2]):
        nn.init.ones_(layer.weight)
    tsx.compress(model, [tsx.Prune(nn.Linear, 0.25, scope=scope)])
    assert pruned_count(model[0]) + pruned_count(model[2]) == (48 * 64 + 64 * 16) // 4


@pytest.mark.parametrize("scope", ["layer", "global"])
def test_a_schedule_from_zero_prunes_nothing_at_first(scope):
    model = two_layers()
    tsx.compress(model, [tsx.Prune(nn.Linear, 0.5, scope=scope, schedule=tsx.Schedule(end=5))])
    assert model[0].mask.all() and model[2].mask.all()


@pytest.mark.parametrize(
    ("pattern", "sparsity"), [("unstructured", 0.5), ("2:4", None), ("2x2", 0.5)]
)
def test_pruned_weights_stay_pruned_however_the_raw_ones_move(pattern, sparsity):
    layer, schedule = nn.Linear(32, 8), tsx.Schedule(end=2, initial=0.25)
    compressor = tsx.compress(layer, [tsx.Prune("", sparsity, pattern=pattern, schedule=schedule)])
    pruned = ~layer.mask
    layer.weight.data = pruned * 100.0
    compressor.step()
    compressor.step()
    assert not layer.mask[pruned].any() and pruned_count(layer) == 128


def test_conv1d_is_grouped_and_patterned_along_its_inputs():
    model = models.gpt2()
    tsx.compress(model, [tsx.Prune("c_fc", pattern="2:4"), tsx.Quantize("c_fc", 4, group_size=8)])
    layer = model.transformer.h[0].mlp.c_fc
    as_linear = nn.Linear(32, 128)
    as_linear.weight.data = layer.weight.data.T.contiguous()
    expected = tsx.SparseLinear.from_dense(as_linear, pattern="2:4", bits=4, group_size=8)
    assert torch.equal(layer.mask.T, expected.mask)
    assert torch.equal(layer.effective_weight().T, expected.effective_weight())
