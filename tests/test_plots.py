import numpy as np
import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models

pytest.importorskip("matplotlib", reason="needs the extra 'plots'")

from torchsparse_ext import plots


def test_the_curves_are_what_training_then_does():
    rules = [
        tsx.Prune("0", 0.75, schedule=tsx.Schedule(2, 0.8, every=3)),
        tsx.Quantize("0", 3, schedule=tsx.Schedule(0.3, 9)),
        tsx.QuantizeActivations("0", schedule=tsx.Schedule(5)),
    ]
    curves = [line.get_ydata() for axes in plots.schedules(rules, 10).axes for line in axes.lines]
    compressor = tsx.compress(models.mlp(), rules, total_steps=10)
    for step in range(11):
        row = tsx.report(compressor.model)["0"]
        found = [row.sparsity, row.bits or plots._FLOAT, row.activation_bits or plots._FLOAT]
        assert [curve[step] for curve in curves] == pytest.approx(found, abs=1e-3)
        compressor.step()


def test_bars_are_the_reports_numbers_and_repeated_layers_share_one():
    report = tsx.report(models.one_shot(models.gpt2(n_layer=10)).pack())
    left, right = plots.layers(report).axes
    labels = [label.get_text() for label in left.get_yticklabels()]
    assert labels[1:3] == ["transformer.wpe", "transformer.h.*.attn.c_attn (x10)"]
    assert list(left.containers[1].datavalues) == pytest.approx([0.8, 0, *[0.8] * 4], abs=1e-3)
    dense, now = (bars.datavalues for bars in right.containers)
    assert (dense[2], now.sum()) == (10 * 4 * 32 * 96, sum(row.nbytes for row in report.layers))


def test_a_mask_is_drawn_as_outputs_by_inputs():
    layer = tsx.SparseConv1D(12, 8, pattern="2:4")
    for source in (layer, tsx.PackedLinear.from_dense(layer), layer.mask.T):
        assert np.array_equal(plots.mask(source).axes[0].images[0].get_array(), layer.mask.T)
    whole, corner, _ = plots.mask(tsx.SparseLinear(1024, 300, pattern="1:4")).axes
    assert (whole.images[0].get_array() == 0.25).all()
    assert corner.images[0].get_array().shape == (48, 48)


def test_a_figure_shows_in_a_notebook_whatever_its_names():
    figure = plots.layers(nn.ModuleDict({r"$\frac{$": nn.Linear(4, 4)}))
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.schedules(tsx.Prune("a", 0.5), 0), "total_steps must be a positive"),
        (lambda: plots.schedules(tsx.KeepLayers("a", [0]), 9), "none has a schedule"),
        (lambda: plots.layers(nn.ReLU()), "no layers"),
        (lambda: plots.mask(models.mlp()), "found Sequential; pick one"),
        (lambda: plots.mask(torch.ones(0, 3)), "empty"),
    ],
)
def test_what_cannot_be_drawn_is_named(draw, message):
    with pytest.raises((ValueError, TypeError), match=message):
        draw()
