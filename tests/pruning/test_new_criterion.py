"""Criteria defined outside the package work everywhere, and no subclass reloads as its base."""

from dataclasses import dataclass

import pytest
import torch

import torchsparse_ext as tsx
from tests import models
from tests.models import reloaded
from tests.numerics import assert_outputs_close
from torchsparse_ext.pruning import CRITERIA, Calibrated, Criterion
from torchsparse_ext.pruning.patterns import Blocks, NofM, Pattern, Unstructured


@dataclass(frozen=True, kw_only=True)
class GradientSum(Criterion):
    """Scores a weight by the sum of |gradient| ** `power` over all steps."""

    name, observes_gradients = "gradient_sum", True
    power: float = 1.0

    def new_state(self, weight, mask):
        return {"total": mask.new_zeros(mask.shape, dtype=torch.float32)}

    def observe(self, state, weight, grad):
        state.total.add_(state.gather(grad.abs() ** self.power))

    def scores(self, state, weight):
        return state.total


@dataclass(frozen=True)
class LoudestInputs(Calibrated):
    """Keeps the weights whose inputs are largest."""

    name, needs_gram = "loudest_inputs", False

    def solve(self, weight, data, request):
        request.rank(data.mean_squares.expand_as(weight), request.sparsity)
        return weight


@pytest.fixture
def registered(monkeypatch):
    for cls in (GradientSum, LoudestInputs):
        CRITERIA.register(cls)
        monkeypatch.setitem(CRITERIA, cls.name, CRITERIA.pop(cls.name))  # removed after the test


def start(model, recipe):
    compressor, optimizer = tsx.compress(model, recipe), torch.optim.SGD(model.parameters(), 0.01)
    compressor.attach(optimizer)
    return compressor, optimizer


def train_one_step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(("pattern", "slot"), [("4x1", "pruning"), ("rows", "output_pruning")])
def test_a_new_criterion_trains_resumes_and_packs(registered, pattern, slot, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(f"""
        - type: prune
          targets: '0'
          sparsity: 0.5
          pattern: {pattern}
          criterion: {{type: gradient_sum, power: 2}}
          schedule: {{end: 2, every: 1}}
    """)
    model, x = models.mlp(), torch.randn(4, 48)
    _, optimizer = start(model, recipe)
    train_one_step(model, optimizer, x)
    loaded = reloaded(model, models.mlp, tmp_path)
    pruning, original = getattr(loaded[0], slot), getattr(model[0], slot)
    assert pruning.criterion == GradientSum(power=2)
    assert pruning.total.any() and torch.equal(pruning.total, original.total)

    train_one_step(model, optimizer, x)
    compressor, optimizer = start(loaded, recipe)
    train_one_step(loaded, optimizer, x)
    pruning = getattr(loaded[0], slot)
    assert torch.equal(pruning.mask, original.mask) and pruning.mask.float().mean() == 0.5
    totals, kept = pruning.pattern.units(pruning.total, pruning.mask, signed=False)
    assert totals[kept].min() > totals[~kept].max()
    assert_outputs_close(reloaded(compressor.pack(), models.mlp, tmp_path)(x), model(x))


def test_a_new_calibrated_criterion_calibrates_saves_and_packs(registered, tmp_path):
    model, x = models.mlp(), torch.randn(64, 48)
    x[:, :24] *= 10
    rule = {"type": "prune", "targets": "0", "sparsity": 0.5, "criterion": "loudest_inputs"}
    tsx.compress(model, [rule]).calibrate([x])
    loaded = reloaded(model, models.mlp, tmp_path)
    assert loaded[0].pruning.criterion == LoudestInputs()
    assert loaded[0].mask[:, :24].all() and not loaded[0].mask[:, 24:].any()
    assert_outputs_close(tsx.pack(loaded)(x), model(x))


def test_loading_names_a_criterion_that_is_not_registered(registered, monkeypatch, tmp_path):
    model = tsx.compress(models.mlp(), [tsx.Prune("0", 0.5, criterion="gradient_sum")]).model
    tsx.save(model, tmp_path / "model")
    monkeypatch.delitem(CRITERIA, "gradient_sum")
    with pytest.raises(ValueError, match=r"unknown criterion 'gradient_sum'.*registers it"):
        tsx.load(models.mlp(), tmp_path / "model")


def subclass(base, **attributes):
    return type("Mine", (base,), attributes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": subclass(tsx.Magnitude)()}, "criterion Mine is not registered"),
        ({"criterion": subclass(tsx.PST, name="mine")()}, "criterion Mine is not registered"),
        ({"pattern": subclass(tsx.Rows)()}, "pattern Mine is not built in"),
        ({"pattern": subclass(Blocks)(4, 1)}, "pattern Mine is not built in"),
        ({"pattern": subclass(NofM)(2, 4)}, "pattern Mine is not built in"),
        ({"pattern": subclass(Unstructured)()}, "pattern Mine is not built in"),
        ({"pattern": subclass(Pattern, __str__=lambda _: "mine")()}, "pattern Mine is not built"),
    ],
)
def test_save_refuses_an_unregistered_subclass_until_it_is_packed(options, message, tmp_path):
    model, x = models.mlp(), torch.randn(4, 48)
    compressor = tsx.compress(model, [tsx.Prune("0", 0.5, **options)])
    expected = model(x)
    with pytest.raises(ValueError, match=f"0: its {message}"):
        tsx.save(model, tmp_path / "model")
    assert not list(tmp_path.iterdir()) and torch.equal(model(x), expected)
    assert_outputs_close(reloaded(compressor.pack(), models.mlp, tmp_path)(x), expected)
