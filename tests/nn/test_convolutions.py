"""Convolutions of any rank and geometry, and under weight norm."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import torchsparse_ext as tsx
from tests import models
from torchsparse_ext.backends.native import extension
from torchsparse_ext.ops._packed_weight import PackedWeight

# A layer, and the sizes of its input after the channels.
LAYERS = {
    "3x3": (partial(nn.Conv2d, 16, 40, 3, padding=1), (13, 17)),
    "pointwise": (partial(nn.Conv2d, 24, 40, 1, 2, bias=False), (9, 7)),
    "stem": (partial(nn.Conv2d, 3, 16, 7, 2, 3), (37, 40)),
    "patches": (partial(nn.Conv2d, 3, 24, 8, 8), (16, 24)),
    "one pixel": (partial(nn.Conv2d, 16, 24, 3), (3, 3)),
    "dilated": (partial(nn.Conv2d, 8, 24, (3, 2), (1, 2), (4, 0), (2, 3)), (11, 12)),
    "grouped": (partial(nn.Conv2d, 24, 36, 3, groups=3, padding="same"), (8, 8)),
    "reflected": (partial(nn.Conv2d, 8, 16, 3, padding=2, padding_mode="reflect"), (6, 7)),
    "depthwise": (partial(nn.Conv2d, 16, 16, 5, groups=16, padding=2), (8, 8)),
    "1-D": (partial(nn.Conv1d, 20, 24, 3, 2, 1), (301,)),
    "1-D, uneven padding": (partial(nn.Conv1d, 16, 32, 4, padding="same", groups=2), (33,)),
    "3-D": (partial(nn.Conv3d, 4, 16, (2, 3, 3), (2, 1, 2), (0, 1, 1)), (4, 7, 9)),
}
ROUNDED = tsx.QuantizeActivations("", symmetric=False)
RULES = {
    "sparse floats": [tsx.Prune("", 0.8)],
    "int4": [tsx.Quantize("", 4, group_size=16, symmetric=False)],
    "int8 inputs": [tsx.Quantize("", 8, group_size=None), ROUNDED],
    "sparse, int8 inputs": [tsx.Prune("", 0.8), tsx.Quantize("", 4, group_size=256), ROUNDED],
    "symmetric inputs": [tsx.Quantize("", 7), tsx.QuantizeActivations("", 6)],
}
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


def layer_and_input(name):
    build, sizes = LAYERS[name]
    layer = build()
    return layer, torch.randn(3, layer.in_channels, *sizes) * torch.rand(3, *[1] * (len(sizes) + 1))


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_packed_convolution_computes_what_was_trained(name, rules, tmp_path, set_threads):
    layer, x = layer_and_input(name)
    compressor = tsx.compress(layer, RULES[rules])
    expected = layer(x)
    found = compressor.pack()(x)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)
    torch.testing.assert_close(layer(x[1]), expected[1], atol=2e-5, rtol=1e-5)
    assert layer(x[:0]).shape == expected[:0].shape
    if x.dim() > 3:
        form = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        last = layer(x.contiguous(memory_format=form))
        assert last.is_contiguous(memory_format=form)
        torch.testing.assert_close(last, expected, atol=2e-5, rtol=1e-5)
    assert torch.equal(models.reloaded(layer, LAYERS[name][0], tmp_path)(x), found)
    set_threads(3)
    torch.testing.assert_close(layer(x), found)


@pytest.mark.skipif(bool(extension.FAILURE), reason="needs the extension")
@pytest.mark.parametrize("name", ["3x3", "grouped", "1-D", "3-D"])
@torch.no_grad()
def test_the_kernel_does_not_decode_and_keeps_a_nan_to_its_image(name, monkeypatch):
    layer, x = layer_and_input(name)
    tsx.compress(layer, RULES["sparse, int8 inputs"]).pack()
    monkeypatch.delattr(PackedWeight, "decode")
    with tsx.use_backend("native"):
        clean = layer(x)
        x[1].view(-1)[5] = torch.nan
        assert layer(x)[1].isnan().all() and torch.equal(layer(x)[::2], clean[::2])


@pytest.mark.parametrize("name", ["3x3", "grouped", "1-D", "3-D"])
def test_calibration_lowers_the_error(name):
    dense, x = layer_and_input(name)
    x = torch.randn(16, *x.shape[1:]).cumsum(-1)  # neighbours are alike, as in real signals
    errors = []
    for criterion in ("magnitude", "refit"):
        compressor = tsx.compress(copy.deepcopy(dense), tsx.Prune("", 0.6, criterion=criterion))
        if compressor.needs_calibration:
            compressor.calibrate([x])
        errors.append((compressor.pack()(x) - dense(x)).norm())
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("pattern", ["2:4", "channels"])
def test_a_conv1d_that_a_pattern_does_not_fit_stays_dense_with_a_warning(pattern):
    model = nn.ModuleList([nn.Conv2d(8, 8, 1), nn.Conv1d(3, 8, 3)])
    pattern = tsx.Channels(dependents=[]) if pattern == "channels" else pattern
    with pytest.warns(UserWarning, match="1 stays dense"):
        tsx.compress(model, tsx.Prune("", 0.5, pattern=pattern))
    assert type(model[1]) is nn.Conv1d


def hooked(layer, dim):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(layer, dim=dim)


@pytest.mark.parametrize("dim", [0, 2])
@pytest.mark.parametrize("normalize", [parametrizations.weight_norm, hooked])
def test_weight_norm_is_folded_while_a_layer_is_compressed(normalize, dim, tmp_path):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(normalize(nn.Conv1d(16, 24, 3), dim=dim))
        for parameter in model.parameters():
            parameter.data *= torch.rand_like(parameter) + 0.5
        return model

    model, x, keys = build(), torch.randn(2, 16, 9), set(build().state_dict())
    original, rules = model(x), [tsx.Prune("", 0.5), tsx.Quantize("", 8)]
    torch.testing.assert_close(tsx.compress(build(), tsx.Prune("", 0.0)).model(x), original)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    compressor = tsx.compress(model, rules)
    before = model(x)
    before.square().mean().backward()
    optimizer.step()
    expected = model(x)
    assert not torch.equal(expected, before) and keys <= set(model.state_dict())

    (resumed := tsx.compress(build(), rules)).model.load_state_dict(model.state_dict())
    assert torch.equal(models.reloaded(model, build, tmp_path)(x), expected)
    assert set(resumed.finalize().state_dict()) == keys
    torch.testing.assert_close(resumed.model(x), expected)
    packed = compressor.pack()(x)
    torch.testing.assert_close(packed, expected)
    assert [row.state for row in tsx.report(model).layers] == ["packed"]
    assert torch.equal(models.reloaded(model, build, tmp_path)(x), packed)
    assert set(tsx.unpack(model).state_dict()) == keys
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("changes", [{"padding": (1, 1)}, {"stride": 2, "dilation": 1}])
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.filterwarnings("ignore:.*too little data")
@torch.no_grad()
def test_geometry_that_was_set_after_a_layer_was_made_is_followed(kernel, changes):
    layer, x = nn.Conv2d(8, 8, kernel), torch.randn(4, 8, 3, 3)
    vars(layer).update(changes)
    compressor = tsx.compress(layer, tsx.Prune("", 0.5, criterion="refit"))
    compressor.calibrate([x])
    expected = layer(x)
    compressor.pack()
    for form in (torch.contiguous_format, torch.channels_last):
        torch.testing.assert_close(layer(x.contiguous(memory_format=form)), expected)
