from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from torchsparse_ext.reporting import timing


def test_mask_sparsity_stays_apart_from_zeros_through_packing_and_loading(tmp_path):
    model = models.mlp()
    dense_nbytes = sum(parameter.nbytes for parameter in model.parameters())
    compressor = tsx.compress(model, [tsx.Prune("0", 0.125), tsx.Quantize("0", 2, group_size=16)])
    zeros, reports = (model[0].effective_weight() == 0).float().mean().item(), [tsx.report(model)]
    tsx.save(compressor.pack(), tmp_path / "m")
    reports += [tsx.report(model), tsx.report(tsx.load(models.mlp(), tmp_path / "m"))]
    assert zeros > 0.2
    for report, state in zip(reports, ["training", "packed", "packed"], strict=True):
        row = report["0"]
        assert (row.state, row.sparsity, row.bits, row.group_size) == (state, 0.125, 2, 16)
        assert row.zeros == pytest.approx(zeros) and row.kernel.startswith(
            tsx.backend_info()["cpu"]
        )
        assert report["2"].note == "not under a rule" and report.dense_nbytes == dense_nbytes
        assert report.sparsity == pytest.approx(0.125 * 48 / 56)


def test_a_name_that_is_no_layer_points_to_the_list():
    with pytest.raises(KeyError, match="no layer named '1'; its `layers`"):
        tsx.report(models.mlp())["1"]


def test_a_tied_weight_is_counted_once():
    report = tsx.report(models.one_shot(models.gpt2()).pack())
    assert report["lm_head"] is report["transformer.wte"]
    assert report.dense_nbytes == sum(p.nbytes for p in models.gpt2().parameters())


@pytest.mark.parametrize(
    ("size", "sparsity", "bits", "note"),
    [
        (512, 0.9, 4, None),
        (512, 0.0, 4, "about level on many"),
        (512, 0.5, None, "at best a little faster"),
        (512, 0.2, None, "dense speed and memory"),
        (512, 0.05, 8, "too few zeros for the file"),
        (32, 0.9, 4, "so small"),
    ],
)
def test_the_report_names_where_packing_does_not_pay(size, sparsity, bits, note):
    if not tsx.backend_info()["backends"]["native"]["available"]:
        pytest.skip("needs the C++ extension")
    packed = tsx.PackedLinear.from_dense(tsx.SparseLinear(size, size, sparsity=sparsity, bits=bits))
    with tsx.use_backend("native"):
        found = tsx.report(packed)[""].note
    assert found is None if note is None else note in found
    with tsx.use_backend("reference"):
        assert "dense" in tsx.report(packed)[""].note


def test_the_table_shows_names_whole_and_as_text():
    name = "[bold]:smile:" + "long" * 40
    model = nn.ModuleDict({name: tsx.SparseLinear(10, 10, sparsity=0.9, bits=4)})
    row = next(line for line in str(tsx.report(model)).splitlines() if name in line)
    assert row.split()[1:6] == ["training", "90.0%", "90.0%", "4", "508"]


def test_names_stay_text_in_a_terminal_and_a_notebook():
    name = "<script>&\x1b[2J\n模"
    report = tsx.report(nn.ModuleDict({name: nn.Linear(4, 4), "b": nn.Linear(4, 4)}))
    first, second = str(report).splitlines()[2:4]
    assert first.startswith(r"<script>&\x1b[2J\n模  dense")
    assert second.index("dense") == first.index("dense") + 1  # 模 is two cells wide
    cells = ElementTree.fromstring(report._repr_html_().replace("<br>", "")).iter("td")
    assert [cell.text for cell in cells][:2] == [r"<script>&\x1b[2J\n模", "dense"]


def test_timing_sums_a_layers_calls_and_names_the_slower_layers(monkeypatch):
    """A fake clock gives 10 us for a dense call, 4 for a packed one, and 30 for the head."""
    model = models.one_shot(models.gpt2()).pack().train()
    model.transformer.h[0].eval()
    modes = [module.training for module in model.modules()]
    hooks = [len(module._forward_pre_hooks) for module in model.modules()]

    def microseconds(layer, call):
        assert layer(*call.args).shape[:2] == (4, 10)
        return 30 if layer is model.lm_head else 4 if hasattr(layer, "packed_weight") else 10

    monkeypatch.setattr(timing, "_microseconds", microseconds)
    monkeypatch.setattr(timing, "_GROUP_NBYTES", 20_000)
    monkeypatch.setattr(timing, "_MAX_ROUNDS", 1)
    report = tsx.report(model, {"input_ids": models.tokens()})
    assert (report["lm_head"].latency_us, report["lm_head"].dense_latency_us) == (34, 20)
    assert report["transformer.h.1.mlp.c_proj"].latency_us == 4
    assert report["transformer.wpe"].latency_us is None
    assert report.slower == ("transformer.wte",)
    assert "Slower than dense on this input: transformer.wte." in str(report)
    assert "66 100 1.52x" in " ".join(str(report).split())
    assert [module.training for module in model.modules()] == modes
    assert [len(module._forward_pre_hooks) for module in model.modules()] == hooks


@pytest.mark.parametrize(
    ("build", "targets", "example"),
    [
        (models.convnet, [nn.Conv2d, nn.Linear], torch.ones(2, 4, 8, 8)),
        (models.Encoder, nn.Module, (models.tokens(),)),
    ],
)
def test_every_kind_of_packed_layer_is_timed_and_nothing_changes(build, targets, example):
    model = tsx.compress(build(), [tsx.Quantize(targets, 4)]).pack()
    before = models.Snapshot(model)
    for layer in tsx.report(model, example).layers:
        assert layer.latency_us > 0 and layer.dense_latency_us > 0
    before.assert_unchanged()


def test_timing_needs_packed_layers():
    with pytest.raises(ValueError, match=r"no packed layers to time; pack\(\) it first"):
        tsx.report(models.mlp(), torch.ones(48))
