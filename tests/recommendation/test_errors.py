import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from torchsparse_ext.calibration.batch import read_batches
from torchsparse_ext.recommendation import input_statistics
from torchsparse_ext.recommendation.errors import estimate_errors
from torchsparse_ext.recommendation.roles import find_roles
from torchsparse_ext.recommendation.settings import Setting

PRUNED, ROUNDED = Setting(sparsity=0.8, is_calibrated=True), Setting(4, 32, is_calibrated=True)


def estimate(model, x, setting):
    tsx.compress(model, tsx.Quantize("0", 8, rounding="gptq"))
    batches = read_batches(model, [x], None)
    return estimate_errors(find_roles(model), {"0": [setting]}, batches)["0"][setting]


def layer(*after):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(64, 64, bias=False), *after)


@pytest.mark.parametrize("setting", [PRUNED, ROUNDED])
def test_calibration_is_expected_to_gain_where_inputs_are_correlated(setting):
    independent, of_rank_four = torch.randn(2048, 64), torch.randn(2048, 4) @ torch.randn(4, 64) / 2
    assert estimate(layer(), of_rank_four, setting) < estimate(layer(), independent, setting) / 2


def test_the_estimate_for_pruning_is_near_what_refit_loses():
    x = torch.randn(4096, 24) @ torch.randn(24, 64) / 5 + 0.4 * torch.randn(4096, 64)
    compressor = tsx.compress(pruned := layer(), tsx.Prune("0", 0.8, criterion="refit"))
    compressor.calibrate([x])
    with torch.no_grad():  # each token is probed by a unit vector, so all outputs share one part
        lost = (pruned(x) - layer()(x)).square().mean(1).sum()
    assert 0.75 < estimate(layer(), x, PRUNED) / lost < 1.6


def test_a_huge_token_that_hardly_reaches_the_output_does_not_set_the_estimate():
    x = torch.randn(512, 64)
    usual = estimate(layer(nn.RMSNorm(64)), x, ROUNDED)
    x[0] *= 1000
    assert estimate(layer(nn.RMSNorm(64)), x, ROUNDED) < 1.2 * usual


def test_many_gram_matrices_are_measured_in_a_few_passes_with_the_same_result(monkeypatch):
    model, runs = nn.Sequential(*(nn.Linear(16, 16) for _ in range(24))), []
    tsx.compress(model, tsx.Quantize(".", 8, rounding="gptq"))
    options = {str(index): [PRUNED] for index in range(24)}
    arguments = find_roles(model), options, read_batches(model, [torch.randn(64, 16)], None)
    expected = estimate_errors(*arguments)
    monkeypatch.setattr(input_statistics, "_NBYTES_OF_A_PASS", 1)
    model.register_forward_hook(lambda *_: runs.append(1))
    assert estimate_errors(*arguments) == expected and len(runs) == 1 + 8
