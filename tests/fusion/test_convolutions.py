"""Norms, residuals and activations that are folded into packed convolutions."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchsparse_ext as tsx
from tests import models

RULES = {
    "floats": [tsx.Prune(nn.Conv2d, 0.8)],
    "integers": [tsx.Quantize(nn.Conv2d, 8), tsx.QuantizeActivations(nn.Conv2d, symmetric=False)],
}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
        self.norm_a, self.norm_b = nn.BatchNorm2d(16), nn.BatchNorm2d(16, affine=False)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norm_b(self.b(self.relu(self.norm_a(self.a(x)))))
        y += x
        return self.relu(y)


class ReadsTwice(Residual):
    def forward(self, x):
        y = self.a(x)
        return F.silu(self.b(self.norm_a(y)) + y)


class ChangesWhatItKept(Residual):
    def forward(self, x):
        kept = y = self.norm_a(self.a(x))
        return self.b(self.relu(y)) + kept


class Clamps(Residual):
    def forward(self, x):
        return super().forward(x).clamp(max=1)


class AsksForATensor(Residual):
    def forward(self, x):
        y = super().forward(x)
        return y + x if isinstance(y, torch.Tensor) else y


class KeepsItsOutput(Residual):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def forward(self, x):
        self.outputs.append(y := super().forward(x))
        return y


class CountsItsCalls(Residual):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class CallsFunctions(Residual):
    def forward(self, x):
        return torch.relu(self.norm_b(self.b(F.relu(self.norm_a(self.a(x)), inplace=True))) + x)


def packed(cls=Residual, rules="floats"):
    model = nn.ModuleList([cls()])
    for norm in (model[0].norm_a, model[0].norm_b):
        for tensor in (norm.running_mean, norm.running_var, *norm.parameters()):
            tensor.data.uniform_(0.5, 1.5)
    return tsx.compress(model, RULES[rules]).pack().eval()


@torch.no_grad()
def unfused(block, x):
    with tsx.use_fusion(False):
        return block(x)


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("cls", [Residual, ReadsTwice, ChangesWhatItKept, CallsFunctions])
@torch.no_grad()
def test_a_block_gives_what_its_own_forward_does(cls, rules, form, monkeypatch):
    model, x = packed(cls, rules), torch.randn(2, 16, 9, 11).contiguous(memory_format=form)
    given, expected = x.clone(), unfused(model[0], x)
    if cls is not ReadsTwice:
        monkeypatch.delattr(F, "batch_norm")
    for block in (model[0], copy.deepcopy(model[0]), pickle.loads(pickle.dumps(model[0]))):
        found = block(x)
        assert (found - expected).norm() < (1e-6 if rules == "floats" else 1e-3) * expected.norm()
        assert found.is_contiguous(memory_format=form) and torch.equal(x, given)
    assert tsx.report(model).blocks == {"0": "fused"}


@pytest.mark.parametrize("cls", [Clamps, AsksForATensor, KeepsItsOutput, CountsItsCalls])
def test_a_block_that_does_anything_else_is_not_fused_or_changed(cls):
    model = packed(cls)
    assert type(model[0]) is cls and tsx.report(model).blocks["0"].startswith("not fused")
    assert not getattr(model[0], "outputs", None) and not getattr(model[0], "calls", None)


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.norm_a.running_mean.add_(1),
        lambda block: setattr(block.norm_b, "eps", 1.0),
        lambda block: setattr(block, "relu", nn.Tanh()),
        lambda block: block.a.register_forward_hook(lambda *call: -call[2]),
        lambda block: block.norm_a.train(),
    ],
)
@torch.no_grad()
def test_a_change_after_the_first_call_takes_effect(change):
    (block,), x = packed(), torch.randn(2, 16, 5, 5)
    before = block(x)
    change(block)
    torch.testing.assert_close(block(x), unfused(block, x))
    assert not torch.allclose(block(x), before, atol=1e-2)


def test_gradients_flow_through_a_fused_block():
    model, x = packed(), torch.randn(2, 16, 5, 5, requires_grad=True)
    plain = tsx.unpack(copy.deepcopy(model))
    assert type(plain[0]) is Residual
    torch.testing.assert_close(*(torch.autograd.grad(m[0](x).sum(), x) for m in (model, plain)))


@torch.no_grad()
def test_a_resnet_folds_all_its_norms_after_loading(tmp_path, monkeypatch):
    model = tsx.compress(models.with_trained_norms(models.resnet()), RULES["floats"]).pack().eval()
    x = torch.randn(2, 3, 32, 32)
    expected, loaded = (
        unfused(model, x).logits,
        models.reloaded(model, models.resnet, tmp_path).eval(),
    )
    monkeypatch.delattr(F, "batch_norm")
    torch.testing.assert_close(loaded(x).logits, expected)
    assert set(tsx.report(loaded).blocks.values()) == {"fused"}


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2),
        nn.MaxPool2d((3, 5), (1, 3), (0, 2), (2, 3)),
        nn.MaxPool2d(3, 2, ceil_mode=True),
    ],
)
@torch.no_grad()
def test_a_max_pool_beside_packed_convolutions_gives_what_torch_does(pool):
    model = nn.ModuleList([nn.Conv2d(8, 8, 1), copy.deepcopy(pool)])
    tsx.compress(model, RULES["floats"]).pack().eval()
    assert tsx.report(model).blocks == {"1": "fused"}
    for width in (9, 16, 37):
        x = torch.randn(2, 3, 10, width)
        x[0, 0, 3, 4], x[1, 1] = torch.nan, -torch.inf
        torch.testing.assert_close(model[1](x), pool(x), rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
def test_a_block_under_accelerates_hook_runs_after_unpacking():
    hooks = pytest.importorskip("accelerate.hooks")
    model, x = nn.ModuleList([Residual()]).eval(), torch.randn(2, 16, 5, 5)
    hooks.add_hook_to_module(model[0], hooks.AlignDevicesHook("cpu"))
    expected = tsx.compress(model, RULES["floats"]).pack()[0](x)
    assert type(model[0]) is not Residual
    torch.testing.assert_close(tsx.unpack(model)[0](x), expected)
