"""Wanda, SparseGPT and refit: their masks, their values, and how they compare."""

import copy

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.calibration.helpers import BLOCKS, CRITERIA, calibrated, error, inputs, text
from tests.models import Snapshot, pruned_count, training_layers
from torchsparse_ext import Prune, Quantize, Schedule


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("scope", ["layer", "row", "global"])
@pytest.mark.parametrize(
    ("pattern", "sparsity", "unit"),
    [
        ("unstructured", 0.73, (1, 1)),
        ("2:4", 0.5, (1, 1)),
        ("4x1", 0.7, (4, 1)),
        ("2x4", 0.6, (2, 4)),
    ],
)
def test_counts_are_exact_under_every_pattern_and_scope(criterion, scope, pattern, sparsity, unit):
    rule = Prune(nn.Linear, sparsity, criterion=criterion, pattern=pattern, scope=scope)
    model = calibrated(models.mlp(hidden=136), rule, inputs().split(200))
    masks = [layer.mask for layer in training_layers(model).values()]
    units = [mask[:: unit[0], :: unit[1]] for mask in masks]
    for mask, kept in zip(masks, units, strict=True):
        assert torch.equal(mask, kept.repeat_interleave(unit[0], 0).repeat_interleave(unit[1], 1))
        assert pattern != "2:4" or (mask.view(-1, 4).sum(1) == 2).all()
    pools = {
        "layer": units,
        "row": [row for kept in units for row in kept],
        "global": [torch.cat([kept.flatten() for kept in units])],
    }
    for pool in pools[scope]:
        assert int((~pool).sum()) == round(sparsity * pool.numel())


def test_wanda_ranks_by_weight_times_input_norm_and_changes_no_weight():
    dense, x = nn.Linear(48, 16), inputs()
    model = calibrated(dense, Prune("", 0.75, criterion="wanda", scope="row"), x.split(100))
    best = (dense.weight.abs() * x.norm(dim=0)).topk(12).indices
    assert torch.equal(model.mask, torch.zeros(16, 48, dtype=torch.bool).scatter(1, best, True))
    assert torch.equal(model.weight, dense.weight) and torch.equal(model.bias, dense.bias)


def test_sparsegpt_makes_optimal_brain_surgeons_update_for_each_pruned_weight():
    dense, x = nn.Linear(80, 6, bias=False), inputs(features=80)
    model = calibrated(dense, Prune("", 0.5, criterion="sparsegpt"), [x])
    gram, weight = x.double().T @ x.double() / len(x), dense.weight.detach().double()
    gram += 0.01 * gram.diagonal().mean() * torch.eye(80)
    for i in range(80):
        inverse, lost = gram[i:, i:].inverse()[0], weight[:, i] * ~model.mask[:, i]
        weight[:, i:] -= lost[:, None] * inverse / inverse[0]
    torch.testing.assert_close(model.effective_weight().double(), weight, atol=1e-4, rtol=0)


def test_refit_reaches_the_least_squares_optimum_on_its_mask():
    dense, x = nn.Linear(48, 4), inputs()
    rule = Prune("", 0.8, criterion=tsx.Refit(ridge=1e-6, weighted=False))
    model, y, best = calibrated(dense, rule, x.split(128)), dense(x).detach(), 0.0
    for kept, wanted in zip(model.mask, y.T, strict=True):
        design = torch.cat([x[:, kept], torch.ones(len(x), 1)], 1).double()
        fitted = design @ torch.linalg.lstsq(design, wanted.double()[:, None]).solution
        best += float((fitted[:, 0] - wanted).square().sum())
    assert float((model(x).detach() - y).square().sum()) == pytest.approx(best, rel=0.02)


@pytest.mark.parametrize(
    ("pattern", "sparsity"), [("unstructured", 0.7), ("2:4", 0.5), ("4x1", 0.6)]
)
def test_each_criterion_beats_the_one_before_on_new_data(pattern, sparsity):
    dense, errors = models.mlp(outputs=32), []
    for criterion in CRITERIA:
        rule = Prune(nn.Linear, sparsity, criterion=criterion, pattern=pattern)
        errors.append(error(calibrated(dense, rule, [inputs()]), dense, inputs(seed=1)))
    magnitude = tsx.compress(
        copy.deepcopy(dense), Prune(nn.Linear, sparsity, pattern=pattern)
    ).model
    assert error(magnitude, dense, inputs(seed=1)) > errors[0] > errors[1] > errors[2]


@pytest.mark.parametrize("build", [models.bert, models.gpt2, models.llama])
def test_refit_is_best_on_a_transformer_and_reloads_whole(build, tmp_path):
    def build_lively():
        return build(initializer_range=0.15)

    dense, ids, errors = build_lively(), models.tokens(seed=50, batch=32), {}
    for criterion in CRITERIA:
        model = calibrated(dense, Prune(BLOCKS, 0.6, criterion=criterion), text(6))
        errors[criterion] = error(model, dense, ids)
    assert errors["refit"] < errors["sparsegpt"] < errors["wanda"]
    reloaded = models.reloaded(tsx.pack(model), build_lively, tmp_path)
    assert error(reloaded, dense, ids) == pytest.approx(errors["refit"], rel=1e-3)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.branch = nn.Linear(48, 48), nn.Linear(48, 48)

    def forward(self, x):
        return self.first(x).tanh() + nn.functional.dropout(self.branch(x), training=self.training)


def test_refit_corrects_what_is_wrong_in_the_residual_that_it_is_added_to():
    dense, x = Residual(), inputs()
    damage = Prune("first", 0.95, criterion="wanda")
    alone = calibrated(dense, damage, [x])
    helped = calibrated(dense, [damage, Prune("branch", 0.1, criterion="refit")], [x])
    assert error(helped, dense, x) < 0.25 * error(alone, dense, x)


def test_refit_spends_its_weights_on_the_outputs_that_matter():
    dense = nn.Sequential(nn.Linear(48, 32), nn.Linear(32, 8))
    dense[1].weight.data[:, 16:] = 0
    kept = {}
    for weighted in (False, True):
        rule = Prune("0", 0.8, criterion=tsx.Refit(weighted=weighted))
        mask = calibrated(dense, rule, [inputs()])[0].mask
        kept[weighted] = float(mask[:16].sum() / mask.sum())
    assert kept[True] > 0.7 and 0.4 < kept[False] < 0.6


class Uneven(Residual):
    def forward(self, x):
        return self.first(x) + 1e-3 * self.branch(x)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_global_scope_takes_most_from_the_layer_that_matters_least(criterion):
    dense, x = Uneven(), inputs()
    even, uneven = (
        calibrated(dense, Prune(nn.Linear, 0.8, criterion=criterion, scope=scope), [x])
        for scope in ("layer", "global")
    )
    assert 0.02 < uneven.branch.mask.float().mean() < 0.03  # an eighth of 0.2 always stays
    assert error(uneven, dense, x) < 0.7 * error(even, dense, x)


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("pattern", ["unstructured", "2:4"])
def test_each_call_follows_the_schedule_and_brings_no_weight_back(criterion, pattern):
    rule = Prune(
        BLOCKS, 0.5, criterion=criterion, pattern=pattern, schedule=Schedule(0, 4, curve="linear")
    )
    model, optimizer, compressor = models.start_run(models.gpt2, [rule])
    layer = model.transformer.h[1].mlp.c_fc
    for stretch, sparsity in enumerate([0.25, 0.5]):
        before = layer.mask.clone()
        models.train(model, optimizer, [2 * stretch, 2 * stretch + 1])
        assert torch.equal(layer.mask, before)
        compressor.calibrate(text())
        assert pruned_count(layer) == sparsity * before.numel()
        assert not (layer.mask & ~before).any()
    assert tsx.report(compressor.pack()).layers


def test_a_run_resumes_between_calibrations():
    rules = [
        Prune(BLOCKS, 0.6, criterion="refit", schedule=Schedule(0, 4, initial=0.3)),
        Quantize(BLOCKS, 4, rounding="gptq", schedule=Schedule(0, 4)),
    ]
    model, optimizer, compressor = models.start_run(models.gpt2, rules)
    compressor.calibrate(text())
    models.train(model, optimizer, range(2))
    twin, twin_optimizer, twin_compressor = models.start_run(models.gpt2, rules)
    twin.load_state_dict(model.state_dict())
    twin_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for run in ((model, optimizer, compressor), (twin, twin_optimizer, twin_compressor)):
        models.train(*run[:2], range(2, 4))
        run[2].calibrate(text())
    assert model.transformer.h[0].mlp.c_fc.current_bits == 4
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("finish", ["pack", "finalize"])
@pytest.mark.parametrize(
    "rule", [Prune("0", 0.5, criterion="wanda"), Quantize("0", 4, rounding="gptq")], ids=str
)
def test_finishing_without_calibration_raises(rule, finish):
    compressor = tsx.compress(models.mlp(), rule)
    snapshot = Snapshot(compressor.model)
    assert compressor.needs_calibration
    with pytest.raises(ValueError, match=rf"\('0'\) has done nothing.*calibrate.*{finish}"):
        getattr(compressor, finish)()
    snapshot.assert_unchanged()


def test_finishing_names_the_total_that_a_schedule_is_waiting_for():
    compressor = tsx.compress(
        models.mlp(), Quantize("0", 4, rounding="gptq", schedule=Schedule(1.0))
    )
    compressor.calibrate([inputs()])
    with pytest.raises(ValueError, match="pass total_steps"):
        compressor.pack()


def test_finishing_after_an_early_calibration_warns():
    rule = Prune("0", 0.8, criterion="wanda", schedule=Schedule(0, 1, initial=0.5))
    compressor = tsx.compress(models.mlp(), rule)
    compressor.calibrate([inputs()])
    compressor.step()
    with pytest.warns(UserWarning, match=r"short of 0.8.*only in calibrate"):
        compressor.pack()


def test_refit_of_rows_refits_the_layer_that_reads_them():
    dense, x, errors = models.mlp(), inputs(), {}
    for criterion in ("wanda", "refit"):
        model = copy.deepcopy(dense)
        compressor = tsx.compress(model, Prune("0", 0.5, criterion=criterion, pattern="rows"))
        compressor.calibrate([x])
        errors[criterion] = error(compressor.finalize(shrink=True), dense, inputs(seed=1))
        assert model[2].in_features == 32
    assert errors["refit"] < 0.3 * errors["wanda"]


@pytest.mark.parametrize("criterion", ["wanda", "refit"])
@pytest.mark.parametrize("scope", ["layer", "global"])
def test_heads_that_give_nothing_go(criterion, scope):
    dense = models.llama()
    for block in dense.model.layers:
        block.self_attn.v_proj.weight.data[8:24] = 0
    rule = Prune("o_proj", 0.5, criterion=criterion, pattern="heads", scope=scope)
    model = calibrated(dense, rule, text())
    for block in model.model.layers:
        assert block.self_attn.o_proj.input_pruning.mask.tolist() == [True, False, False, True]
    assert error(tsx.pack(model), dense, models.tokens()) < 1e-6


def test_sparsegpt_refuses_whole_rows_by_name():
    with pytest.raises(ValueError, match=r"'sparsegpt'.*no meaning for whole rows; use 'refit'"):
        Prune("0", 0.5, criterion="sparsegpt", pattern="rows")


@pytest.mark.parametrize("criterion", ["sparsegpt", "refit"])
def test_convolutions_are_fitted_on_their_patches(criterion):
    dense = models.convnet()[:4].eval()
    images = nn.functional.interpolate(torch.randn(32, 4, 4, 4), size=12, mode="bilinear")
    model = calibrated(dense, Prune(nn.Conv2d, 0.6, criterion=criterion), images.split(16))
    magnitude = tsx.compress(copy.deepcopy(dense), Prune(nn.Conv2d, 0.6)).model
    assert error(model, dense, images) < 0.5 * error(magnitude, dense, images)


def test_options_come_from_a_recipe_and_are_checked():
    recipe = [
        {
            "type": "prune",
            "targets": "0",
            "sparsity": 0.5,
            "criterion": {"type": "refit", "ridge": 0.2},
        }
    ]
    assert calibrated(models.mlp(), recipe, [inputs()])[0].pruning.criterion == tsx.Refit(ridge=0.2)
    with pytest.raises(ValueError, match="Refit: iterations must be a positive"):
        tsx.Refit(iterations=0)
    with pytest.raises(ValueError, match="SparseGPT: damping must be a number"):
        tsx.SparseGPT(damping=0)


class WritesInPlace(nn.Sequential):
    """Changes a tensor that the backward pass needs, as RWKV does in eval mode."""

    def forward(self, x):
        y = self[1](hidden := self[0](x).tanh())
        hidden.mul_(2)
        return y


@pytest.mark.parametrize(
    ("rule", "most_error"),
    [
        (Prune("", 0.2, criterion="refit", scope="global"), 0.25),
        (Quantize("", 4, group_size=16, rounding="refit"), 0.1),
    ],
    ids=["criterion", "rounding"],
)
def test_refit_goes_on_if_the_backward_pass_fails(rule, most_error):
    model, x = WritesInPlace(nn.Linear(32, 32), nn.Linear(32, 8)), torch.randn(256, 32)
    dense, compressor = copy.deepcopy(model), tsx.compress(model, rule)
    with pytest.warns(UserWarning, match="WritesInPlace: its backward pass failed"):
        compressor.calibrate([x])
    assert 0 < error(compressor.pack(), dense, x) < most_error
