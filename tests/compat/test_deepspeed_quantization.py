"""DeepSpeed's quantizers and MoQ, where the original goes wrong and where it is only odd."""

import copy

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.compat import helpers
from tests.compat.helpers import MLP, ConvNet, activations, config, pruning, start, weights
from tests.models import Snapshot
from tests.numerics import DTYPES, assert_identical, assert_outputs_close
from torchsparse_ext.compat import deepspeed as ds

QUANTIZERS = [ds.SymQuantizer, ds.AsymQuantizer, ds.TernaryQuantizer, ds.BinaryQuantizer]


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_a_group_with_no_range_comes_back_unchanged(quantizer):
    x = torch.stack([torch.zeros(8), torch.full((8,), -0.25), torch.randn(8)])
    assert_identical(quantizer.apply(x, 4, None, None, 3)[:2], x[:2])


def test_a_padding_row_stays_zero():
    model, given = models.bert(), config(weights("word_embeddings", 8))
    start(model, given)
    assert models.logits(model).isfinite().all()
    assert not ds.redundancy_clean(model, given).bert.embeddings.word_embeddings.weight[0].any()


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize("size", [1e-6, 4e4])
def test_half_precision_is_scaled_in_float32(quantizer, size):
    x = (torch.linspace(-1, 1, 16) * size).half()
    assert_identical(quantizer.apply(x, 8), quantizer.apply(x.float(), 8).half())
    assert quantizer.apply(x, 8).isfinite().all()


def test_a_group_count_that_does_not_divide_is_refused_at_set_up():
    snapshot = Snapshot(MLP())
    with pytest.raises(AssertionError, match=r"fc3: quantize_groups \(32\) must divide the 48"):
        ds.init_compression(snapshot.model, config(weights("fc", quantize_groups=32)))
    snapshot.assert_unchanged()


def test_ternary_and_binary_refuse_a_range():
    with pytest.raises(AssertionError, match="takes no range"):
        ds.TernaryQuantizer.apply(torch.ones(4), 2, torch.tensor(0.0), torch.tensor(1.0))


def test_no_bits_and_no_groups_are_refused():
    with pytest.raises(AssertionError, match="needs 1 bit or more"):
        ds.SymQuantizer.apply(torch.ones(4), 0)
    with pytest.raises(AssertionError, match=r"quantize_groups \(0\)"):
        ds.Quantizer(q_groups=0).quantize([[moq_weight(8, 1)]])


def test_a_convolution_runs_unquantized_before_its_offset_and_a_quantized_model_can_be_copied():
    model, x = ConvNet().eval(), torch.randn(2, 2, 4, 4)
    dense, scheduler = model(x), start(model, config(weights("conv", schedule_offset=1)))
    assert_identical(model(x), dense)
    scheduler.step()
    model(x).sum().backward()
    assert_identical(copy.deepcopy(model)(x), model(x))
    assert not torch.equal(model(x), dense)


@pytest.mark.parametrize("mode", ["symmetric", "asymmetric"])
def test_an_uncalibrated_static_range_passes_the_input_through(mode):
    model, x = MLP().eval(), torch.randn(2, 8)
    dense = model(x)
    start(model, config(activations("fc", range_calibration="static", quantization_type=mode)))
    assert_identical(model(x), dense)
    with pytest.raises(ValueError, match=r"fc1: .*seen no data"):
        tsx.pack(model)


def test_moq_quantizes_with_no_engine_and_so_does_cleaning():
    model, given = MLP(), config(weights("fc1", 3, start_bits=12, period=0, schedule_offset=1))
    raw, scheduler, levels = model.fc1.weight.clone(), start(model, given), []
    untrained = ds.redundancy_clean(copy.deepcopy(model), given)
    for _ in range(11):
        levels.append(model.fc1.current_bits)
        scheduler.step()
    assert levels == [None, None, *range(11, 2, -1)] and torch.equal(model.fc1.weight, raw)
    expected = ds.SymQuantizer.apply(raw, 3)
    for cleaned in (untrained, ds.redundancy_clean(model, given)):
        assert_identical(cleaned.fc1.weight, expected)


def test_cleaning_before_moq_has_finished_says_so():
    model, given = MLP(), config(weights("fc1", 4, start_bits=8, period=9))
    start(model, given)
    with pytest.warns(UserWarning, match="MoQ has not finished"):
        assert len(ds.redundancy_clean(model, given).fc1.weight.unique()) <= 16


def test_stochastic_rounding_is_honoured_in_the_forward_pass():
    model, draws = MLP(), []
    scheduler = start(model, config(weights("fc1", 3, rounding="stochastic")))
    for _ in range(100):
        scheduler.step()
        draws.append(model.fc1.effective_weight())
    raw = model.fc1.weight
    inside = raw < 0.7 * raw.abs().max()  # the top of the range is clipped
    errors = [
        (w - raw)[inside].abs().mean()
        for w in (torch.stack(draws).mean(0), ds.SymQuantizer.apply(raw, 3))
    ]
    assert errors[0] < errors[1] / 3


def test_the_top_of_the_range_is_clipped_once_and_never_again():
    layer, given = nn.Linear(2, 1), config(weights("*", 4))
    layer.weight.data = torch.tensor([[1.0, 0.5]])
    scheduler = start(layer, given)
    for _ in range(2):
        ds.redundancy_clean(layer, given)
        scheduler.step()
        assert layer.weight.tolist() == layer.effective_weight().tolist() == [[0.875, 0.5]]
    assert tsx.pack(layer).weight.tolist() == [[0.875, 0.5]]


def moq_weight(start_bits, period):
    weight = nn.Parameter(torch.randn(4, 4))
    weight.start_bits, weight.target_bits, weight.q_period = start_bits, 4, period
    return weight


def test_the_blend_stops_at_zero():
    quantizer, shares = ds.Quantizer(q_mixed_fp16=True, q_change_ratio=0.3), []
    for _ in range(5):
        quantizer.quantize([[moq_weight(4, 0)]], False, False)
        shares.append(quantizer.quantize_real_ratio)
    assert shares == pytest.approx([0.7, 0.4, 0.1, 0, 0])


def test_curvature_stretches_the_period_and_an_overflow_skips_the_call():
    quantizer, weight = ds.Quantizer(q_eigenvalue=True), moq_weight(8, 1)
    quantizer.quantize([[weight]], True, False)
    quantizer.quantize([[weight]], False, True, {id(weight): (0.6, 0)})
    assert (quantizer.qsteps, weight.start_bits, weight.q_period) == (1, 7, 6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("clean", [False, True])
@pytest.mark.parametrize(
    ("bits", "mode"), [(1, "symmetric"), (2, "symmetric"), (8, "symmetric"), (4, "asymmetric")]
)
def test_a_model_packs_into_codes_of_its_true_width(bits, mode, clean, dtype, tmp_path):
    def build():
        return MLP((256, 64, 32, 4)).to(dtype)

    model, x = build(), torch.randn(3, 256).to(dtype)
    given = config(
        weights("fc[12]", bits, quantize_groups=16, quantization_type=mode),
        pruning("sparse", "fc2"),
        pruning("row", "fc1", related=[["fc2"]]),
    )
    start(model, given)
    expected = ds.redundancy_clean(copy.deepcopy(model), given)
    loaded = models.reloaded(
        tsx.pack(ds.redundancy_clean(model, given) if clean else model), build, tmp_path
    )
    for name in ("fc1", "fc2"):
        assert_identical(loaded.get_submodule(name).weight, expected.get_submodule(name).weight)
        assert tsx.report(loaded)[name].bits == bits
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(loaded(x), expected(x), rtol=8 * eps, atol=2 * eps)
    assert loaded.state_dict()["fc1.weight_codes"].nbytes <= 32 * 256 * bits / 8
    assert list(model.state_dict()) == list(loaded.state_dict())


@pytest.mark.parametrize("back_on", [False, True])
def test_quantization_switched_off_for_a_while_leaves_no_stale_scale(back_on):
    model, x = MLP(), torch.randn(3, 8)
    start(model, config(weights("fc[12]", 4)))
    model.fc1.weight_quantization_enabled = False
    model.fc1.weight.data *= 7
    assert_identical(model.fc1.effective_weight(), model.fc1.weight)
    model.fc1.weight_quantization_enabled = back_on
    expected, weight = model(x), model.fc1.effective_weight().detach().clone()
    assert weight.abs().max() > 0.85 * model.fc1.weight.abs().max()
    assert_identical(tsx.pack(model).fc1.weight, weight)
    assert_outputs_close(model(x), expected)
    assert [tsx.report(model)[name].bits for name in ("fc1", "fc2")] == [4 if back_on else None, 4]


@pytest.mark.parametrize(
    ("groups", "factor"), [(32, 1), (1, 1e-38)], ids=["groups split a row", "subnormal scale"]
)
def test_what_codes_cannot_hold_packs_as_floats_and_says_so(groups, factor):
    model, x = MLP(), torch.randn(3, 8)
    model.fc1.weight.data *= factor
    start(model, config(weights("fc1", quantize_groups=groups)))
    expected = model(x)
    with pytest.warns(UserWarning, match="fc1: packed as floats"):
        assert_outputs_close(tsx.pack(model)(x), expected)


def test_a_tied_head_is_quantized_with_its_embedding(tmp_path):
    model, given = models.gpt2().eval(), config(weights("wte"), activations("lm_head"))
    start(model, given)
    expected = models.logits(model)
    ds.redundancy_clean(model, given)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_outputs_close(
        models.logits(models.reloaded(tsx.pack(model), models.gpt2, tmp_path)), expected
    )
    conflicting = weights("wte")
    conflicting["weight_quantization"]["different_groups"]["head"] = {
        "params": {"start_bits": 8, "target_bits": 8},
        "modules": ["lm_head"],
    }
    with pytest.raises(ValueError, match=r"lm_head: tied to transformer\.wte"):
        ds.init_compression(models.gpt2(), helpers.config(conflicting))


def test_a_printed_layer_names_deepspeeds_grid_before_and_after_cleaning():
    model, whole = MLP(), config(weights("fc1", quantize_groups=4))
    ds.init_compression(model, whole)
    assert "(bits=4, grid='deepspeed', groups=4, symmetric=True)" in repr(model.fc1)
    ds.redundancy_clean(model, whole)
    assert "(bits=4, grid='deepspeed', groups=None, symmetric=True)" in repr(model.fc1)
