"""What a released version wrote must open for ever. The files under fixtures/ are never rewritten.

Each folder has a recipe, and a run of it saved after 2 of its 8 steps (with `save`, and as a state
dict) and packed at the end. expected.safetensors holds the effective weights at those two times.
Its folder techniques/ has the same for the other rules, and a model packed on DeepSpeed's grids.
Its folder fitted/ is a run whose rules need data, saved after its calibration.
Its folder pretrained/ is a packed and shrunk Llama as `save_pretrained` wrote it, in two shards.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import torchsparse_ext as tsx
from tests.numerics import assert_outputs_close

VERSIONS = sorted((Path(__file__).parents[1] / "fixtures").glob("v*"))
every_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


def build():
    layers = {
        "embed": nn.Embedding(6, 12),
        "floats": nn.Linear(12, 4),
        "conv": nn.Conv2d(2, 3, 2),
        "binary": nn.Linear(10, 4),
        "head": nn.Linear(12, 6, bias=False),
    }
    layers["head"].weight = layers["embed"].weight
    return nn.ModuleDict(layers)


@every_version
def test_a_packed_file_opens(folder):
    model = tsx.load(build(), folder / "packed.safetensors")
    expected = load_file(folder / "expected.safetensors")
    for name, layer in model.items():
        assert torch.equal(layer.weight, expected[f"packed.{name}"])


@every_version
@pytest.mark.parametrize("form", ["file", "state dict"])
def test_a_run_resumes_with_its_recipe(folder, form):
    model, expected = build(), load_file(folder / "expected.safetensors")
    if form == "file":
        tsx.load(model, folder / "training.safetensors")
    compressor = tsx.compress(model, folder / "recipe.yaml")
    if form == "state dict":
        model.load_state_dict(torch.load(folder / "state_dict.pt", weights_only=True))
    assert (compressor.steps, compressor.total_steps) == (2, 8)
    for name, layer in model.items():
        assert torch.equal(layer.effective_weight(), expected[f"training.{name}"])
    for _ in range(6):
        compressor.step()
    for name, layer in compressor.pack().items():
        assert torch.equal(layer.weight, expected[f"packed.{name}"])


@every_version
@pytest.mark.filterwarnings("error:.*not reached")
@pytest.mark.parametrize("form", ["file", "state dict"])
def test_a_calibrated_run_packs_without_its_data(folder, form):
    model, folder = build(), folder / "fitted"
    if form == "file":
        tsx.load(model, folder / "training.safetensors")
    compressor = tsx.compress(model, folder / "recipe.yaml")
    if form == "state dict":
        model.load_state_dict(torch.load(folder / "state_dict.pt", weights_only=True))
    compressor.pack()
    for name, weight in load_file(folder / "expected.safetensors").items():
        assert torch.equal(model[name].weight, weight)
    assert (tsx.report(model)["floats"].sparsity, tsx.report(model)["floats"].bits) == (0.5, 4)


class Techniques(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 8, 1))
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 12, 0.0) for _ in range(2))

    def forward(self, x):
        x = self.conv(x).flatten(2).mT
        for layer in self.layers:
            x = layer(x)
        return x


@every_version
@pytest.mark.parametrize("name", ["training", "packed", "deepspeed"])
def test_a_file_with_the_other_techniques_opens(folder, name):
    expected = load_file(folder / "techniques" / "expected.safetensors")
    model = tsx.load(Techniques().eval(), folder / "techniques" / f"{name}.safetensors")
    if name == "training":
        assert tsx.compress(model, folder / "techniques" / "recipe.yaml").steps == 2
    assert_outputs_close(model(expected["x"]), expected[name])


@every_version
def test_a_folder_from_save_pretrained_opens(folder):
    from transformers import AutoModelForCausalLM

    import torchsparse_ext.integrations.transformers  # noqa: F401

    expected = load_file(folder / "pretrained" / "expected.safetensors")
    model = AutoModelForCausalLM.from_pretrained(folder / "pretrained")
    assert {layer.state for layer in tsx.report(model).layers} == {"packed"}
    assert_outputs_close(model(expected["ids"]).logits, expected["logits"])
