"""Rounding toward the original model's outputs. test_gptq.py has what it shares with GPTQ."""

import pytest
import torch
from torch import nn

from tests.calibration.helpers import Stack, calibrated, error, inputs
from tests.numerics import assert_identical
from torchsparse_ext import Prune, Quantize, QuantizeActivations


def rounded(targets, rounding, bits=3):
    return Quantize(targets, bits, group_size=16, grid="full_range", rounding=rounding)


def errors_of(dense, rules):
    """Return the errors on new inputs with refit and with GPTQ, given the rules for a rounding."""
    fitted = (calibrated(dense, rules(name), [inputs(2048)]) for name in ("refit", "gptq"))
    return [error(model, dense, inputs(seed=1)) for model in fitted]


@pytest.mark.parametrize("sparsity", [0.0, 0.3])
def test_a_layer_corrects_the_error_of_the_one_before(sparsity):
    dense = nn.Sequential(nn.Linear(48, 96), nn.Linear(96, 16))
    dense[1].weight.data *= torch.rand(16, 96).argsort(1) >= 96 * sparsity
    ours, gptq = errors_of(
        dense, lambda name: [Quantize("0", 3), Prune("1", sparsity), rounded("1", name, 8)]
    )
    assert ours < 0.6 * gptq


@pytest.mark.parametrize("others", [[], [QuantizeActivations("blocks", symmetric=False)]])
def test_a_residual_stack_loses_less_than_by_gptq(others):
    ours, gptq = errors_of(Stack(), lambda name: [rounded("blocks", name), *others])
    assert ours < 0.8 * gptq


def test_the_search_for_scales_gains_on_a_single_layer():
    ours, gptq = errors_of(nn.Linear(48, 64), lambda name: rounded("", name))
    assert ours < 0.95 * gptq


@pytest.mark.parametrize("live", [0, 10])
def test_inputs_that_are_always_zero_keep_their_weights(live):
    dense, x = nn.Linear(48, 8), inputs() * (torch.arange(48) < live)
    model = calibrated(dense, rounded("", "refit", 8), [x])
    torch.testing.assert_close(model.effective_weight(), dense.weight, atol=0.03, rtol=0)


def test_the_units_of_the_inputs_do_not_matter():
    dense = nn.Linear(48, 8, bias=False)
    small, large = (calibrated(dense, rounded("", "refit"), [inputs() * 2.0**n]) for n in (-20, 20))
    assert_identical(small.effective_weight(), large.effective_weight())
