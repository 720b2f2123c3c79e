"""A subclass with its own `forward` keeps that behaviour, and its weight is packed."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchsparse_ext as tsx
from tests import models
from torchsparse_ext.ops._packed_weight import PackedWeight


class Transposing(nn.Linear):
    def forward(self, hidden):
        return hidden @ self.weight.T + self.bias


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x.tanh())


class Normalizing(nn.Linear):
    def forward(self, x):
        return F.linear(x, F.normalize(self.weight))


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


class Positions(nn.Embedding):
    def forward(self, ids, start=1):
        return self.weight[start : start + ids.shape[1]]


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, (2, 0)))


LAYERS = {
    "transposing": (lambda: Transposing(32, 24), lambda: torch.randn(2, 5, 32)),
    "doubling": (lambda: Doubling(32, 24), lambda: torch.randn(5, 32)),
    "normalizing": (lambda: Normalizing(32, 24), lambda: torch.randn(5, 32)),
    "scaled": (lambda: Scaled(20, 32), lambda: torch.randint(20, (2, 5))),
    "positions": (lambda: Positions(20, 32), lambda: torch.randint(20, (2, 5))),
    "causal": (lambda: Causal(16, 24, 3), lambda: torch.randn(2, 16, 9)),
}
RULES = [tsx.Prune("", 0.5), tsx.Quantize("", 4, group_size=16)]


@pytest.mark.parametrize("name", LAYERS)
def test_it_trains_packs_and_reloads(name, tmp_path):
    build, x = LAYERS[name][0], LAYERS[name][1]()
    layer, own = build(), type(build())
    compressor = tsx.compress(layer, RULES)
    layer(x).square().sum().backward()
    assert layer.weight.grad[layer.mask].any() and not layer.weight.grad[~layer.mask].any()
    plain = copy.deepcopy(compressor).finalize()
    assert type(plain) is own
    torch.testing.assert_close(layer(x), plain(x))

    assert isinstance(compressor.pack(), own) and tsx.report(layer).layers[0].state == "packed"
    with torch.no_grad():
        torch.testing.assert_close(layer(x), plain(x))
        for again in (models.reloaded(layer, build, tmp_path), pickle.loads(pickle.dumps(layer))):
            assert torch.equal(again(x), layer(x))
    torch.testing.assert_close(torch.export.export(layer, (x,)).module()(x), plain(x))
    assert type(tsx.unpack(layer)) is own and torch.equal(layer.weight, plain.weight)


@pytest.mark.parametrize("name", ["transposing", "doubling", "scaled", "positions"])
def test_a_product_or_a_lookup_does_not_decode_the_weight(name, monkeypatch):
    layer, x = tsx.compress(LAYERS[name][0](), RULES).pack(), LAYERS[name][1]()
    expected = layer.to_dense()(x)
    monkeypatch.delattr(PackedWeight, "decode")
    with torch.no_grad():
        torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("name", ["transposing", "doubling", "causal"])
def test_its_input_is_rounded_as_in_training(name):
    layer, x = LAYERS[name][0](), LAYERS[name][1]()
    compressor = tsx.compress(layer, [*RULES, tsx.QuantizeActivations("", 4, symmetric=False)])
    with torch.no_grad():
        expected = layer(x)
        torch.testing.assert_close(compressor.pack()(x), expected)


def test_a_tied_embedding_and_head_are_stored_once(tmp_path):
    model = nn.Sequential(Scaled(512, 64), nn.Linear(64, 512, bias=False))
    model[1].weight = model[0].weight
    tsx.save(tsx.compress(model, tsx.Quantize("", 8)).pack(), tmp_path / "file")
    assert model[0].packed_weight is model[1].packed_weight
    assert (tmp_path / "file").stat().st_size < 1.2 * 512 * 64


def test_only_one_that_computes_as_its_base_is_calibrated():
    model = nn.Sequential(Transposing(32, 32), Doubling(32, 8))
    compressor = tsx.compress(model, tsx.Prune("", 0.5, criterion="refit"))
    with pytest.warns(UserWarning, match="^1: its own forward may change what its weight"):
        compressor.calibrate([torch.randn(64, 32)])
    assert tsx.report(compressor.pack()).sparsity == 0.5


class Rewriting(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class Routing(nn.Linear):
    def forward(self, x):
        return super().forward(x).topk(2)


class Needy(nn.Linear):
    def forward(self, x, other):
        return super().forward(x) + other


class Decoding(nn.Linear):
    def decode(self, y):
        return y @ self.weight


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (Rewriting, "writes to its weight"),
        (Routing, "returns no single tensor"),
        (Needy, "failed on a probe"),
        (Decoding, r"decode\(\) would compute with its raw weight"),
    ],
)
def test_one_that_cannot_be_stood_in_for_stays_dense_and_unchanged(cls, reason):
    model = nn.ModuleList([nn.Linear(32, 32), cls(32, 8)])
    before = model[1].weight.detach().clone()
    with pytest.warns(UserWarning, match=f"1 stays dense: {cls.__name__}.*{reason}"):
        tsx.compress(model, RULES).pack()
    assert type(model[1]) is cls and torch.equal(model[1].weight, before)
    assert tsx.report(model)["1"].note.startswith(f"skipped: {cls.__name__}")
