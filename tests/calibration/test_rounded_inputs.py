"""Calibration for layers whose inputs are rounded, either at the time or afterwards."""

import copy

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests.calibration.helpers import assert_same_weights, calibrated, error, inputs
from torchsparse_ext import Prune, Quantize, QuantizeActivations, Schedule
from torchsparse_ext.ops import fake_quantize

SPARSEGPT, GPTQ = Prune("", 0.7, criterion="sparsegpt"), Quantize("", 4, rounding="gptq")
REFIT = Prune("", 0.7, criterion=tsx.Refit(weighted=False))


class Faint(nn.Module):
    """Half of the inputs of `down` hardly vary, like GELU units that are off."""

    def __init__(self, offset):
        super().__init__()
        self.up, self.down, self.offset = nn.Linear(48, 64), nn.Linear(64, 16), offset

    def forward(self, x):
        strong, faint = self.up(x).chunk(2, -1)
        return self.down(torch.cat([strong, 1e-4 * faint + self.offset], -1))


@pytest.mark.parametrize(
    "rule",
    [
        Prune("down", 0.6, criterion="refit"),
        Prune("down", 0.6, criterion="sparsegpt"),
        Quantize("down", 4, rounding="gptq"),
    ],
    ids=["refit", "sparsegpt", "gptq"],
)
@pytest.mark.parametrize("offset", [0.0, -0.17])
def test_inputs_that_hardly_vary_do_not_amplify_later_rounding(rule, offset):
    def harm_of_rounding(model):
        rounding = QuantizeActivations("down", symmetric=False)
        return error(tsx.compress(copy.deepcopy(model), rounding).model, model, inputs(seed=1))

    # The faint inputs hold some of what pruning `up` takes from the strong ones.
    dense, damage = Faint(offset), Prune("up", 0.8, criterion="wanda", scope="row")
    model = copy.deepcopy(dense)
    compressor = tsx.compress(model, [damage, rule])
    compressor.calibrate([inputs()])
    assert harm_of_rounding(compressor.finalize()) < 4 * harm_of_rounding(dense)


def test_a_token_with_a_huge_outlier_does_not_stiffen_refit():
    dense, x = nn.Linear(49, 32, bias=False), nn.functional.pad(inputs(2048), (0, 1))
    dense.weight.data[:, -1] = 0
    spiked = x.clone()
    spiked[0, -1] = 3e4  # as at a language model's first token
    plain, other = (error(calibrated(dense, REFIT, [t]), dense, x) for t in (x, spiked))
    assert other < 1.1 * plain


@pytest.mark.parametrize("rule", [SPARSEGPT, GPTQ], ids=["sparsegpt", "gptq"])
def test_a_layer_is_calibrated_on_its_own_rounded_inputs(rule):
    dense, x = nn.Linear(48, 16), inputs()
    model = calibrated(dense, [rule, QuantizeActivations("", 3)], [x])
    expected = calibrated(dense, rule, [fake_quantize(x, 3, None)])
    torch.testing.assert_close(model.effective_weight(), expected.effective_weight())
    assert not torch.equal(model.weight, calibrated(dense, rule, [x]).weight)


def test_rounding_that_has_not_started_changes_nothing():
    dense, x = nn.Linear(48, 16), inputs()
    model = calibrated(dense, [REFIT, QuantizeActivations("", 3, schedule=Schedule(5))], [x])
    assert torch.equal(model.weight, calibrated(dense, REFIT, [x]).weight)


def test_refit_aims_at_the_outputs_for_unrounded_inputs():
    dense, x, rounding = nn.Linear(48, 16), inputs(), QuantizeActivations("", 3)
    model = calibrated(dense, [Prune("", 0.1, criterion="refit"), rounding], [x])
    unpruned = tsx.compress(copy.deepcopy(dense), rounding).model
    assert error(model, dense, x) < 0.7 * error(unpruned, dense, x)


class TwoReaders(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(48, 16), nn.Linear(48, 16)

    def forward(self, x):
        return self.first(x) * self.second(x)


@pytest.mark.parametrize(("coarse", "exact"), [("first", "second"), ("second", "first")])
def test_layers_that_round_one_input_differently_do_not_share_statistics(coarse, exact):
    dense, x, rule = TwoReaders(), inputs(), Prune(nn.Linear, 0.7, criterion="sparsegpt")
    mixed, both, neither = (
        calibrated(dense, [rule, *(QuantizeActivations(name, 3) for name in names)], [x])
        for names in ([coarse], [coarse, exact], [])
    )
    assert_same_weights(getattr(mixed, coarse), getattr(both, coarse))
    assert_same_weights(getattr(mixed, exact), getattr(neither, exact))
