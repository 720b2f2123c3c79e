"""Activations, and the ways of bringing a weight to its grid."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchsparse_ext as tsx
from tests import models
from tests.model.test_resume import resumed_from_a_file, through_pickle
from tests.models import Snapshot, logits, reloaded
from tests.numerics import assert_identical, assert_outputs_close
from torchsparse_ext import Quantize, QuantizeActivations, Schedule
from torchsparse_ext.ops import fake_quantize


def identity(size, *rules):
    layer = nn.Linear(size, size, bias=False)
    nn.init.eye_(layer.weight).requires_grad_(False)
    return layer, tsx.compress(layer, rules)


@pytest.mark.parametrize("symmetric", [True, False])
def test_each_token_has_its_own_range_and_a_straight_gradient(symmetric):
    layer, _ = identity(16, QuantizeActivations("", 4, symmetric=symmetric))
    x = (torch.randn(2, 3, 16) * torch.tensor([0, 1e-3, 1e3])[:, None]).requires_grad_()
    assert_identical(layer(x), fake_quantize(x, 4, None, symmetric=symmetric))
    layer(x).sum().backward()
    assert (x.grad == 1).all()


def test_each_image_has_its_own_range(tmp_path):
    conv, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 5, 5) * torch.tensor([1, 99]).view(2, 1, 1, 1)
    expected = conv(fake_quantize(x.flatten(1), 4, None).view_as(x))
    compressor = tsx.compress(conv, [QuantizeActivations("", 4)])
    assert_identical(conv(x), expected)
    assert_identical(reloaded(compressor.pack(), lambda: nn.Conv2d(3, 4, 3), tmp_path)(x), expected)


@pytest.mark.parametrize(("symmetric", "levels"), [(True, 15), (False, 16)])
def test_a_static_range_moves_between_steps_and_only_in_training(symmetric, levels):
    layer, compressor = identity(2, QuantizeActivations("", 4, static=True, symmetric=symmetric))
    for extremes in ([[-1.0, 2.0], [-2.0, 0.0]], [[-22.0, 42.0], [-torch.inf, 0.0]]):
        for x in torch.tensor(extremes):
            layer(x)
        layer.eval()(torch.tensor([-999.0, 999.0]))
        layer.train()
        compressor.step()
    assert layer.activation_quantizer.range.tolist() == pytest.approx([-3, 4])
    x = torch.linspace(-9, 9, 1000).view(-1, 2)
    y, inside = layer.half().float().eval()(x), (x > -2.8) & (x < 3.8)
    assert len(y.unique()) == levels and y.max().item() == pytest.approx(4, abs=0.25)
    assert (y - x)[inside].abs().max() <= y.unique().diff().max() / 2
    grid = compressor.pack().activation_quantizer
    assert (grid.bits, grid.grid.symmetric, grid.range) == (4, symmetric, pytest.approx((-3, 4)))
    assert_identical(layer(x), y)


def test_recomputation_finds_the_same_static_range():
    plain, x = models.mlp(), torch.randn(4, 48)
    compressor = tsx.compress(plain, [QuantizeActivations(nn.Linear, 4, static=True)])
    compressor.calibrate([x / 2])
    recomputed = copy.deepcopy(plain)
    plain(x).square().sum().backward()
    checkpoint(recomputed, x, use_reentrant=False).square().sum().backward()
    assert_identical(plain[2].weight.grad, recomputed[2].weight.grad)
    assert_outputs_close(plain.state_dict(), recomputed.state_dict())


def test_a_static_range_needs_data_before_it_is_packed():
    (layer, compressor), x = identity(4, QuantizeActivations("", static=True)), torch.randn(3, 4)
    assert torch.equal(layer.eval()(x), x)
    snapshot = Snapshot(layer.train())
    with pytest.raises(ValueError, match=r"seen no data.*calibrate\(\)"):
        compressor.pack()
    with pytest.raises(ValueError, match="no batches"):
        compressor.calibrate([])
    snapshot.assert_unchanged()
    compressor.calibrate([x, (2 * x,), {"input": -x}])
    assert layer.training and layer.activation_quantizer.range[1] == max(2 * x.max(), -x.min())
    compressor.calibrate([(x, "label")], forward=lambda model, batch: model(batch[0]))
    assert compressor.pack().activation_quantizer.range == (x.min(), x.max())


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("build", [models.gpt2, models.Encoder])
def test_activations_resume_pack_and_reload(build, static, tmp_path):
    rules = [QuantizeActivations(".*", 6, static=static, schedule=Schedule(1, 4))]
    rules += [Quantize(models.LAYERS, 4, rounding="stochastic", blend=2, schedule=Schedule(0, 3))]
    compressor = resumed_from_a_file(build, rules, 3, tmp_path)
    model = compressor.model
    expected = logits(model.eval())
    loaded = reloaded(compressor.pack(), build, tmp_path)
    assert_outputs_close(logits(loaded), expected)
    assert tsx.report(loaded) == tsx.report(model) and "4/a6" in str(tsx.report(loaded))

    other = through_pickle(model, weights_only=False)
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits(other), logits(model))


def test_finalize_says_that_plain_layers_keep_float_inputs():
    layer, compressor = identity(4, QuantizeActivations(""))
    with pytest.warns(UserWarning, match="does not quantize its input"):
        compressor.finalize()
    assert type(layer) is nn.Linear and list(layer.state_dict()) == ["weight"]


def test_each_new_width_fades_in_from_the_float_weight():
    layer, schedule = nn.Linear(16, 4), Schedule(1, 7, every=6, initial=4)
    compressor = tsx.compress(layer, [Quantize("", 2, blend=4, schedule=schedule)])
    shares = [1, 1, 0.75, 0.5, 0.25, 0, 0, 1, 0.75, 0.5, 0.25, 0, 0]
    for step, share in enumerate(shares):
        rounded = fake_quantize(layer.weight, 4 if step < 7 else 2, 128)
        assert_outputs_close(layer.effective_weight(), share * layer.weight + (1 - share) * rounded)
        compressor.step()
    assert torch.equal(compressor.pack().weight, rounded)


def test_a_weight_packed_while_it_fades_stays_what_it_was():
    layer = nn.Linear(16, 4)
    compressor = tsx.compress(layer, [Quantize("", 2, blend=0.5)], total_steps=8)
    compressor.step()
    expected = layer.effective_weight()
    with (
        pytest.warns(UserWarning, match="packed as floats"),
        pytest.warns(UserWarning, match="75% of the float weight"),
    ):
        assert torch.equal(compressor.pack().weight, expected)


@pytest.mark.parametrize("symmetric", [True, False])
def test_stochastic_rounding_is_unbiased_and_holds_still_within_a_step(symmetric):
    layer, draws = nn.Linear(16, 4), []
    rules = [Quantize("", 3, symmetric=symmetric, rounding="stochastic"), tsx.Prune("", 0.25)]
    compressor, state = tsx.compress(layer, rules), torch.get_rng_state()
    for _ in range(200):
        compressor.step()
        draws.append(layer.effective_weight().detach())
    assert torch.equal(torch.get_rng_state(), state)
    draws, target = torch.stack(draws), layer.weight.detach() * layer.mask
    nearest = fake_quantize(target, 3, 128, symmetric=symmetric)
    assert (draws.mean(0) - target).abs().mean() < (nearest - target).abs().mean() / 4
    assert not draws[:, ~layer.mask].any()
    assert max(len(values.unique()) for values in draws.flatten(1).T) == 2
    layer(torch.ones(16)).sum().backward()
    assert torch.equal(layer.weight.grad, layer.mask.float())
    assert torch.equal(layer.effective_weight(), draws[-1])
    assert torch.equal(compressor.pack().weight, draws[-1])


@pytest.mark.parametrize("bits", [1, 2, 3])
@pytest.mark.parametrize(
    "build", [lambda: nn.Conv2d(32, 64, 4, bias=False), lambda: nn.Embedding(64, 512)]
)
def test_narrow_convolutions_and_embeddings_take_their_true_size(build, bits, tmp_path):
    layer = build()
    compressor = tsx.compress(layer, [Quantize("", bits, group_size=None)])
    expected = layer.effective_weight()
    assert max(len(row.unique()) for row in expected) == max(2, 2**bits - 1)
    assert torch.equal(reloaded(compressor.pack(), build, tmp_path).weight, expected)
    assert (tmp_path / "model.safetensors").stat().st_size < expected.numel() * bits / 8 + 800


def test_an_embedding_rounds_stochastically_as_its_whole_weight_does():
    layer, ids = nn.Embedding(9, 16, padding_idx=0), torch.tensor([[0, 3], [8, 3]])
    tsx.compress(layer, [Quantize("", 4, rounding="stochastic")])
    assert torch.equal(layer(ids), F.embedding(ids, layer.effective_weight()))
    layer(ids).sum().backward()
    assert layer.weight.grad[:, 0].tolist() == [0, 0, 0, 2, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (lambda: QuantizeActivations("mlp", 1), "from 2 to 8"),
        (lambda: QuantizeActivations("mlp", static="yes"), "static must be True or False"),
        (lambda: QuantizeActivations("wpe"), "'wpe' matches no layer"),
        (lambda: [QuantizeActivations("mlp"), QuantizeActivations("c_fc")], "selected by both"),
        (lambda: Quantize("mlp", 2, rounding="stochastic"), "chosen by sign"),
        (lambda: Quantize("mlp", 4, blend=1.5), "blend must be a number of steps"),
    ],
)
def test_a_wrong_rule_is_named(rules, message):
    with pytest.raises(ValueError, match=message):
        tsx.compress(models.gpt2(), rules())
