"""`double()` on a packed model converts all of it, although no kernel takes float64."""

import copy
import pickle

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx

RULES = {
    "floats": [tsx.Prune("0|2|4", 0.8)],
    "codes": [tsx.Quantize("0|2|4", 4)],
    "rounded inputs": [tsx.Quantize("0|2|4", 8), tsx.QuantizeActivations("2")],
}
IDS = torch.arange(24).view(2, 3, 4)


def build():
    layers = [nn.Embedding(24, 16), nn.LayerNorm(16), nn.Linear(16, 8), nn.LayerNorm(8)]
    return nn.Sequential(*layers, nn.Conv2d(3, 5, 1))


@pytest.fixture(params=RULES)
def packed(request):
    return tsx.compress(build(), RULES[request.param]).pack()


def test_every_layer_computes_in_float64(packed):
    doubled = copy.deepcopy(packed).double()
    reloaded = copy.deepcopy(doubled)
    reloaded.load_state_dict(doubled.state_dict())
    for model in (doubled, pickle.loads(pickle.dumps(doubled)), reloaded):
        assert {model[i].weight.dtype for i in range(5)} == {torch.float64}
        with torch.no_grad():
            torch.testing.assert_close(model(IDS), packed(IDS).double(), rtol=0, atol=1e-5)
    x = torch.randn(2, 3, 4, 8, dtype=torch.float64)
    torch.testing.assert_close(doubled[4](x), doubled[4].to_dense()(x), rtol=0, atol=1e-14)


def test_the_report_says_that_no_kernel_runs():
    row = tsx.report(tsx.compress(build(), RULES["codes"]).pack().double())["2"]
    assert row.kernel.startswith("reference") and "decoded on every call" in row.note


def test_converting_back_loses_nothing(packed):
    expected = packed(IDS)
    assert torch.equal(packed.double().float()(IDS), expected)


def test_files_refuse_float64_by_name(packed, tmp_path):
    tsx.save(packed, tmp_path / "file")
    with pytest.raises(
        ValueError, match=r"0: a file holds no packed layer in float64; call \.float"
    ):
        tsx.save(packed.double(), tmp_path / "file")
    with pytest.raises(ValueError, match="float32 in the file and float64 in the model"):
        tsx.load(packed, tmp_path / "file")
