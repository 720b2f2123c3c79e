import pytest
from torch import nn

import torchsparse_ext as tsx
from tests import models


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


def test_a_tied_weight_is_counted_once():
    report = tsx.report(models.one_shot(models.gpt2()).pack())
    assert report["lm_head"] is report["transformer.wte"]
    assert report.dense_nbytes == sum(p.nbytes for p in models.gpt2().parameters())


@pytest.mark.parametrize(
    ("size", "sparsity", "bits", "note"),
    [
        (512, 0.9, 4, None),
        (512, 0.0, 4, "no faster, or a little slower, on many"),
        (512, 0.5, None, "slower than dense on one token"),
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
