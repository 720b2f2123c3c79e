"""The grid with signed scales. tests/ops runs its codes through every layout and backend."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import torchsparse_ext as tsx
from tests import models
from tests.numerics import DTYPES, assert_identical, assert_outputs_close
from torchsparse_ext.quantization.grids import FullRangeGrid


def full_range(targets=".", bits=4, group_size=32, **options):
    return tsx.Quantize(targets, bits, group_size=group_size, grid="full_range", **options)


def test_the_first_extreme_weight_gets_the_lowest_level_whatever_its_sign():
    weight = torch.tensor([[8.0, -7.9, 1.2, 0.0, -4.0, 3.9], [-2.0, 2.0, 0.3, 0.0, 0.0, 0.0]])
    codes = FullRangeGrid(4).encode(weight, 4, None, None)
    assert codes.scales.tolist() == [[-1.0, 0.5], [0.25, 0.0]]
    assert codes.values.tolist() == [[0, 15, 7, 8, 0, 15], [0, 15, 9, 8, 8, 8]]


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("group_size", [32, 20, None])
@pytest.mark.parametrize("dtype", DTYPES)
def test_codes_decode_to_what_trains_and_pruned_weights_play_no_part(dtype, group_size, bits):
    grid, weight = FullRangeGrid(group_size), torch.randn(200, 90).to(dtype)
    mask = torch.rand(weight.shape) < 0.9
    spoiled = weight.masked_fill(~mask, torch.nan)
    codes, trained = (f(spoiled, bits, mask, None) for f in (grid.encode, grid.fake_quantize))
    assert_identical(codes.decode(), trained)
    assert_identical(grid.fake_quantize(weight * mask, bits, None, None), trained)
    assert_identical(grid.fake_quantize(trained, bits, None, None), trained)
    assert not trained[~mask].any() and (codes.scales < 0).any() and (codes.scales > 0).any()
    assert len(codes.values.unique()) == 2**bits
    assert not any(group.amin(1).any() for group in codes.values.split(group_size or 90, 1))


@pytest.mark.parametrize(("bits", "share"), [(3, 0.65), (4, 0.82)])
def test_it_loses_less_than_the_default_grid(bits, share):
    weight = torch.randn(256, 128)
    ours = FullRangeGrid(32).fake_quantize(weight, bits, None, None) - weight
    default = tsx.ops.fake_quantize(weight, bits, 32) - weight
    assert ours.square().sum() < share * default.square().sum()


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_in_groups_of_32_float16_holds_every_scale(bits):
    weight = torch.randn(800, 64) * torch.logspace(-42, 37, 800)[:, None]
    codes = FullRangeGrid(32).encode(weight, bits, None, None)
    assert_identical(codes.scales.half().float(), codes.scales.float())
    assert_identical(codes.decode(), FullRangeGrid(32).fake_quantize(weight, bits, None, None))
    peaks = weight.abs().amax(1, keepdim=True)
    half = 2 ** (bits - 1)
    is_close = (codes.decode() - weight).abs() <= peaks * (1 / half + 2**-7) + half * 2**-24
    assert is_close[peaks[:, 0] < 65280 * half].all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_shows_in_its_group_alone(value):
    weight = torch.randn(1, 64)
    weight[0, 40] = value
    rounded = FullRangeGrid(32).fake_quantize(weight, 4, None, None)
    assert rounded.isnan()[0].tolist() == [False] * 32 + [True] * 32


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("build", [models.gpt2, models.llama])
@pytest.mark.filterwarnings("error:.*packed as floats")
def test_it_trains_on_a_schedule_resumes_and_packs(build, rounding, tmp_path):
    targets, schedule = "mlp|lm_head", tsx.Schedule(1, 3)
    rules = [
        tsx.Prune("mlp", 0.5, schedule=schedule),
        full_range(targets, 2, 16, rounding=rounding, schedule=schedule),
    ]
    model, optimizer, compressor = models.start_run(build, rules)
    models.train(model, optimizer, range(4))
    expected = models.logits(model.eval())
    assert_identical(models.logits(models.reloaded(model, build, tmp_path).eval()), expected)
    weights = {name: m.effective_weight() for name, m in models.training_layers(model).items()}
    packed = models.reloaded(compressor.pack(), build, tmp_path).eval()
    for name, weight in weights.items():
        assert_identical(packed.get_submodule(name).weight, weight)
        assert tsx.report(packed)[name].bits == 2
    assert_outputs_close(models.logits(packed), expected)


def test_stochastic_rounding_is_unbiased():
    weight = torch.tensor([1.0, 0.3, -0.1, 0.0]).repeat(4000, 1)
    noise = torch.randint(256, weight.shape, dtype=torch.uint8)
    rounded = FullRangeGrid().fake_quantize(weight, 2, None, noise)
    torch.testing.assert_close(rounded.mean(0), weight[0], atol=0.015, rtol=0)


def test_the_gradient_goes_straight_to_the_kept_weights():
    weight, mask = torch.randn(4, 8, requires_grad=True), torch.rand(4, 8) < 0.5

    def total(weight):
        return FullRangeGrid(4).fake_quantize(weight, 3, mask, None).sum()

    assert_identical(torch.autograd.grad(total(weight), weight)[0], mask.float())
    assert_identical(torch.func.grad(total)(weight), mask.float())


def test_one_graph_serves_every_bit_width_and_both_states_export():
    torch.compiler.reset()
    model, x, counter = models.mlp(), torch.randn(3, 48), CompileCounterWithBackend("aot_eager")
    compressor = tsx.compress(model, full_range(schedule=tsx.Schedule(1, 3)))
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for _ in range(4):
        assert_outputs_close(compiled(x), model(x))
        compressor.step()
    assert counter.frame_count == 1
    expected = model(x)
    assert_outputs_close(torch.export.export(model, (x,)).module()(x), expected)
    assert_outputs_close(torch.export.export(compressor.pack(), (x,)).module()(x), expected)


def test_activations_can_use_it(tmp_path):
    model, x = models.mlp(), torch.randn(2, 3, 48)
    rules = [full_range(), tsx.QuantizeActivations(".", 4, grid="full_range")]
    compressor, layer = tsx.compress(model, rules), model[0]
    rounded = FullRangeGrid().encode(x.flatten(0, 1), 4, None, None).decode().view_as(x)
    expected = nn.functional.linear(rounded, layer.effective_weight(), layer.bias)
    assert_outputs_close(layer(x), expected)
    with torch.no_grad():
        packed = models.reloaded(compressor.pack(), models.mlp, tmp_path)
        assert_outputs_close(packed[0](x), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: full_range(bits=1), "needs 2 bits or more"),
        (lambda: full_range(symmetric=False), "has no zero point"),
        (lambda: tsx.QuantizeActivations(".", grid="full_range", symmetric=False), "no zero point"),
        (lambda: tsx.QuantizeActivations(".", grid="full_range", static=True), "no static range"),
    ],
)
def test_a_combination_with_no_meaning_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("group_size", [32, 20, 200, None])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernel_matches_the_reference_bit_for_bit(dtype, group_size, bits):
    sizes = torch.logspace(-44, 37, 300).clamp(max=torch.finfo(dtype).max / 8)[:, None]
    tied = torch.randint(-3, 4, (300, 90)).float()  # both signs of the extreme, in any order
    weight = torch.cat([torch.randn(300, 90) * sizes, tied * sizes, torch.zeros(1, 90)]).to(dtype)
    grid = FullRangeGrid(group_size)
    for mask in (None, torch.rand(weight.shape) < 0.5):
        codes, values = (f(weight, bits, mask, None) for f in (grid.encode, grid.fake_quantize))
        with tsx.use_backend("reference"):
            expected = grid.encode(weight, bits, mask, None)
            assert torch.equal(values, grid.fake_quantize(weight, bits, mask, None))
        assert codes.encoding == expected.encoding
        assert_identical(codes.values, expected.values)
        assert_identical(codes.scales, expected.scales)
