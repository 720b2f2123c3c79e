"""Roundings from outside the package, one for training and one for calibration."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.numerics import assert_identical
from torchsparse_ext.quantization.roundings import (
    ROUNDINGS,
    CalibratedRounding,
    NoiseRounding,
    Stochastic,
)


@dataclass(frozen=True)
class Directed(NoiseRounding):
    name = "directed"
    up: bool = False

    def draw_(self, noise, generator):
        return noise.fill_(255 * self.up)


class LeastSquares(CalibratedRounding):
    """Refits the weight to the original model's outputs, and leaves the rounding to the grid."""

    name, needs_targets = "least_squares", True

    def solve(self, weight, mask, data, grid, bits):
        return torch.linalg.solve(data.gram, data.cross, left=False) * mask


@pytest.fixture(autouse=True)
def registered():
    for rounding in (Directed, LeastSquares):
        ROUNDINGS.register(rounding)
    yield
    del ROUNDINGS["directed"], ROUNDINGS["least_squares"]


def reloaded(model, path, build=models.mlp):
    tsx.save(model, path / "model.safetensors")
    return tsx.load(build(), path / "model.safetensors")


def test_one_for_training_trains_packs_saves_and_loads(tmp_path):
    rounding = {"type": "directed", "up": True}
    rule = {"type": "quantize", "targets": ".", "bits": 4, "rounding": rounding}
    compressor = tsx.compress(model := models.mlp(), [rule])
    compressor.step()
    weight, step = model[0].effective_weight(), model[0].weight.abs().max() / 7
    assert (weight > model[0].weight - step / 256).all()

    resumed = reloaded(model, tmp_path)
    assert resumed[0].quantization.rounding == Directed(up=True)
    assert_identical(resumed[0].effective_weight(), weight)
    other = tsx.compress(models.mlp(), tsx.Quantize(".", 4, rounding="stochastic")).model
    with pytest.raises(ValueError, match="the checkpoint was made with"):
        other.load_state_dict(model.state_dict())
    assert_identical(reloaded(compressor.pack(), tmp_path)[0].weight, weight)


def test_one_for_calibration_gets_the_original_outputs_and_packs(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))

    dense, x, errors = build(), torch.randn(256, 8), {}
    for rounding in ("nearest", "least_squares"):
        rules = [tsx.Quantize("0", 3), tsx.Quantize("1", 8, rounding=rounding)]
        compressor = tsx.compress(copy.deepcopy(dense), rules)
        if compressor.needs_calibration:
            compressor.calibrate([x])
        assert_identical(reloaded(compressor.model, tmp_path, build)(x), compressor.model(x))
        errors[rounding] = (reloaded(compressor.pack(), tmp_path, build)(x) - dense(x)).norm()
    assert errors["least_squares"] < errors["nearest"] / 2  # it undoes the first layer's error


def test_a_subclass_is_not_saved_as_its_base(tmp_path):
    class Zero(Stochastic):
        def draw_(self, noise, generator):
            return noise.zero_()

    model = tsx.compress(models.mlp(), tsx.Quantize(".", 4, rounding=Zero())).model
    with pytest.raises(ValueError, match="0: its rounding Zero is not registered"):
        tsx.save(model, tmp_path / "model.safetensors")
