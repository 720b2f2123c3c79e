"""Layer kinds from outside the package, from compress to a file."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.numerics import assert_identical, assert_outputs_close
from torchsparse_ext.nn.kinds import KINDS, Kind


class Scaled(nn.Module):
    """A user's own layer: no bias, a weight stored as [inputs, outputs], and a further step."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs))

    def forward(self, input):
        return input @ self.weight / 4


class ScaledKind(Kind):
    name, module_class, transposed = "scaled", Scaled, True


class Conv1dKind(Kind):
    """With the optional parts, for unpadded convolutions of stride 1."""

    name, module_class = "toy_conv1d", nn.Conv1d
    spatial_dims, structured_patterns = 1, ("channels",)

    def axes(self, layer):
        outputs = ("out_channels",), {"weight": 0, "bias": 0}
        return {"outputs": outputs, "inputs": (("in_channels",), {"weight": 1})}

    def input_rows(self, layer, input):
        return input.unfold(2, layer.kernel_size[0], 1).movedim(2, 1).flatten(2)


class Gated(nn.Module):
    """A layer whose `forward` takes more than its input, and keeps a running mean."""

    def __init__(self):
        super().__init__()
        self.weight, self.calls = nn.Parameter(torch.randn(4, 8)), 0
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, input, gate, *, shift=0):
        assert not hasattr(self, "bias")
        output = F.linear(input, self.weight) * gate + shift
        self.mean, self.calls = output.detach().mean(0), self.calls + 1
        return output


class GatedKind(Kind):
    name, module_class = "gated", Gated


@pytest.fixture(autouse=True)
def registered():
    for kind in (ScaledKind, Conv1dKind, GatedKind):
        KINDS.register(kind)
    yield
    for kind in (ScaledKind, Conv1dKind, GatedKind):
        KINDS.pop(kind.name, None)


def build():
    return nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Conv1d(8, 6, 2), Scaled(13, 5))


def reloaded(model, path):
    tsx.save(model, path / "model.safetensors")
    return tsx.load(build(), path / "model.safetensors")


def test_it_trains_packs_saves_and_loads(tmp_path):
    model, x = build(), torch.randn(2, 4, 16)
    rules = [tsx.Prune(".", 0.5), tsx.Quantize(".", 4), tsx.QuantizeActivations("2")]
    compressor = tsx.compress(model, rules)
    assert isinstance(model[0], nn.Conv1d) and type(model[0]).__name__ == "SparseConv1d"
    assert_identical(model[0](x), F.conv1d(x, model[0].effective_weight(), model[0].bias))
    assert_identical(model[3](torch.eye(13)), model[3].effective_weight() / 4)
    (expected := model(x)).sum().backward()
    assert model[3].weight.grad.any() and not model[3].weight.grad[~model[3].mask].any()

    for state in ("training", "packed"):
        for twin in (reloaded(model, tmp_path), pickle.loads(pickle.dumps(model))):
            assert_outputs_close(twin(x), expected)
            assert {(row.state, row.bits) for row in tsx.report(twin).layers} == {(state, 4)}
        compressor.pack()
    assert "decoded on every call" in tsx.report(model)["3"].note
    assert type(model[3].to_dense()) is Scaled


def test_it_compiles_and_finalizes():
    model, x = build(), torch.randn(2, 4, 16)
    compressor, expected = tsx.compress(model, tsx.Prune(".", 0.5)), model(x)
    assert_outputs_close(torch.compile(model, fullgraph=True, backend="eager")(x), expected)
    assert_outputs_close(compressor.finalize()(x), expected)
    assert [(type(m), vars(m).keys()) for m in model] == [
        (type(m), vars(m).keys()) for m in build()
    ]


def test_its_class_can_be_constructed_as_peft_does_for_an_adapter():
    layer = tsx.compress(nn.Conv1d(4, 8, 3), tsx.Prune("", 0.5)).model
    other, x = type(layer)(4, 2, 3, bias=False), torch.randn(1, 4, 5)
    assert_identical(other(x), F.conv1d(x, other.weight))


def test_it_calibrates_on_its_own_input_rows():
    dense, x, errors = build(), torch.randn(64, 1, 16) + torch.randn(64, 4, 16) / 8, {}
    for criterion in ("magnitude", "refit"):
        compressor = tsx.compress(copy.deepcopy(dense), tsx.Prune("0", 0.5, criterion=criterion))
        if compressor.needs_calibration:
            compressor.calibrate([x])
        errors[criterion] = (compressor.model[0](x) - dense[0](x)).norm()
    assert errors["refit"] < errors["magnitude"] / 2


def test_it_shrinks_along_its_own_axes(tmp_path):
    model, x = build(), torch.randn(2, 4, 16)
    rules = [tsx.Prune("0", 0.5, pattern="channels"), tsx.Quantize("[02]", 4, group_size=4)]
    compressor, expected = tsx.compress(model, rules), model(x)
    packed = reloaded(compressor.pack(), tmp_path)
    assert packed[0].out_channels == packed[2].in_channels == 4
    assert_outputs_close(packed(x), expected)


def test_what_a_kind_leaves_out_is_refused_by_name(monkeypatch):
    with pytest.raises(ValueError, match=r"3: pattern 'rows' .*exclude it"):
        tsx.compress(build(), tsx.Prune("3", 0.5, pattern="rows"))
    monkeypatch.delattr(Conv1dKind, "input_rows")
    compressor = tsx.compress(build(), tsx.Prune("0", 0.5, criterion="wanda"))
    with pytest.raises(ValueError, match="toy_conv1d layers cannot be calibrated"):
        compressor.calibrate([torch.randn(2, 4, 16)])


def test_a_file_with_an_unknown_kind_is_refused(tmp_path):
    tsx.save(tsx.compress(build(), tsx.Quantize("3", 4)).pack(), tmp_path / "model.safetensors")
    del KINDS["scaled"]
    before = models.Snapshot(model := build())
    with pytest.raises(ValueError, match=r"3: .*'scaled'"):
        tsx.load(model, tmp_path / "model.safetensors")
    before.assert_unchanged()


def test_its_forward_keeps_its_arguments_and_its_state():
    layer, x = Gated(), torch.randn(3, 8)
    compressor = tsx.compress(layer, tsx.Prune("", 0.5))
    expected = F.linear(x, layer.effective_weight()) * 2 + 1
    for calls in (1, 2):
        assert_outputs_close(layer(x, 2, shift=1), expected)
        assert_outputs_close(layer.mean, expected.mean(0))
        assert layer.calls == calls
        compressor.pack()


@pytest.mark.parametrize("name", ["kind", "mask"])
def test_an_attribute_that_conversion_would_hide_is_refused_by_name(name):
    setattr((model := build())[3], name, "its own")
    with pytest.raises(ValueError, match=f"3: it has an attribute '{name}'.*rename"):
        tsx.compress(model, tsx.Prune("3", 0.5))


def test_a_kind_registered_again_replaces_the_first():
    class Bare(Kind):
        name, module_class = "toy_conv1d", nn.Conv1d

    assert tsx.compress(build(), tsx.Prune("0", 0.5)).model[0].kind == Conv1dKind()
    del KINDS[Bare.name]
    KINDS.register(Bare)
    compressor = tsx.compress(build(), tsx.Prune("0", 0.5, criterion="wanda"))
    with pytest.raises(ValueError, match="toy_conv1d layers cannot be calibrated"):
        compressor.calibrate([torch.randn(2, 4, 16)])
