"""A grid from outside the package, for weights and activations, from a recipe to a file."""

from dataclasses import dataclass, replace
from functools import cached_property

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.numerics import assert_identical, assert_outputs_close
from torchsparse_ext.formats import Encoding, Matrix
from torchsparse_ext.quantization import GRIDS, DefaultGrid, Grid


@dataclass(frozen=True)
class FixedStep(Grid):
    """Multiples of 2^`exponent`, whatever the values are."""

    name = "fixed_step"
    exponent: int = -4

    def encode(self, weight, bits, mask, noise):
        rows, cols = weight.shape
        encoding = Encoding(rows, cols, weight.dtype, bits, min(self.group_size or cols, cols))
        step, zero = 2.0**self.exponent, encoding.zero_code
        levels = (weight / step).round().clamp(-zero, zero - 1)
        codes = (levels if mask is None else levels * mask) + zero
        scales = torch.full((rows, encoding.groups), step, dtype=torch.bfloat16)
        return Matrix(encoding, codes.to(torch.uint8).contiguous(), scales)


class Halved(DefaultGrid):
    """It inherits the name "default", and is not registered."""

    def encode(self, weight, bits, mask, noise):
        return super().encode(weight / 2, bits, mask, noise)


@pytest.fixture(autouse=True)
def registered():
    GRIDS.register(FixedStep)
    yield
    GRIDS.pop(FixedStep.name, None)


RECIPE = """
- {type: prune, targets: '0', sparsity: 0.5, pattern: rows}
- {type: prune, targets: '.', sparsity: 0.25}
- {type: quantize, targets: '.', bits: 4, group_size: 16, grid: {type: fixed_step, exponent: -5}}
- {type: quantize_activations, targets: '.', bits: 6, grid: fixed_step}
"""


@pytest.fixture
def compressor(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return tsx.compress(models.mlp(), tmp_path / "recipe.yaml")


def test_it_trains_packs_saves_and_loads(compressor, tmp_path):
    model, x, path = compressor.model, torch.randn(5, 48), tmp_path / "model.safetensors"
    weight = (model[0].weight * 32).round().clamp(-8, 7) / 32 * model[0].mask
    inputs = (x * 16).round().clamp(-32, 31) / 16
    assert_outputs_close(model[0](x), inputs @ weight.T + model[0].effective_bias())
    (expected := model(x)).sum().backward()
    assert model[0].weight.grad.any() and not model[0].weight.grad[~model[0].mask].any()

    tsx.save(model, path)
    resumed = tsx.load(models.mlp(), path)
    assert resumed[0].quantization.grid == FixedStep(group_size=16, exponent=-5)
    assert_identical(resumed(x), expected)

    tsx.save(compressor.pack(), path)
    packed = tsx.load(models.mlp(), path)
    assert [layer.bits for layer in tsx.report(packed).layers] == [4, 4]
    with torch.no_grad():  # where the kernels would quantize the input, were the grid theirs
        assert_outputs_close(packed(x), expected)


def test_a_checkpoint_of_another_grid_or_other_options_is_refused(compressor):
    for grid in (None, "fixed_step"):
        rule = tsx.Quantize(".", 4, group_size=16, grid=grid)
        other = tsx.compress(models.mlp(), rule).model
        with pytest.raises(ValueError, match=r"0: the checkpoint was made with grid=.*-5"):
            other.load_state_dict(compressor.model.state_dict(), strict=False)


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_file_that_names_an_unknown_grid_is_refused(compressor, tmp_path, is_packed):
    tsx.save(compressor.pack() if is_packed else compressor.model, tmp_path / "model.safetensors")
    del GRIDS["fixed_step"]
    before = models.Snapshot(model := models.mlp())
    with pytest.raises(ValueError, match=r"0: unknown grid 'fixed_step'.*import the code"):
        tsx.load(model, tmp_path / "model.safetensors")
    before.assert_unchanged()


def test_a_subclass_never_passes_for_the_default_grid(tmp_path):
    layer, path = nn.Linear(8, 4), tmp_path / "layer.safetensors"
    compressor = tsx.compress(layer, tsx.Quantize("", 8, grid=Halved()))
    assert_identical(
        weight := layer.effective_weight(), tsx.ops.fake_quantize(layer.weight / 2, 8, None)
    )
    with pytest.raises(ValueError, match="its grid Halved is not registered"):
        tsx.save(layer, path)
    default = tsx.compress(nn.Linear(8, 4), tsx.Quantize("", 8, group_size=None)).model
    with pytest.raises(ValueError, match=r"made with grid='.*\.Halved'"):
        default.load_state_dict(layer.state_dict())
    tsx.save(compressor.pack(), path)  # codes and scales need no grid
    assert_identical(tsx.load(nn.Linear(8, 4), path).weight, weight)


def test_nor_does_it_for_activations(tmp_path):
    layer, x = nn.Linear(8, 4), torch.randn(3, 8)
    rules = [tsx.Quantize("", 8), tsx.QuantizeActivations("", grid=Halved())]
    compressor, expected = tsx.compress(layer, rules), layer(x)
    with torch.no_grad():
        assert_outputs_close(compressor.pack()(x), expected)
    with pytest.raises(ValueError, match="its grid Halved is not registered"):
        tsx.save(layer, tmp_path / "layer.safetensors")


def test_codes_that_differ_from_what_was_trained_are_not_packed():
    class TrainsOnFloats(DefaultGrid):
        def fake_quantize(self, weight, bits, mask, noise):
            return weight

    layer = nn.Linear(8, 4)
    compressor, weight = (
        tsx.compress(layer, tsx.Quantize("", 4, grid=TrainsOnFloats())),
        layer.weight,
    )
    with pytest.warns(UserWarning, match="packed as floats"):
        assert_identical(compressor.pack().weight, weight)


def spoiled(spoil):
    """Return a grid that passes each of `FixedStep`'s results through `spoil`."""

    class Spoiled(FixedStep):
        def encode(self, weight, bits, mask, noise):
            return spoil(super().encode(weight, bits, mask, noise))

    return Spoiled()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: replace(m, scales=m.scales.float()), "its tensor 'scales'"),
        (lambda m: replace(m, values=m.values.long()), "its tensor 'codes'"),
        (lambda m: replace(m, scales=None), "must return"),
        (lambda m: replace(m, encoding=replace(m.encoding, dtype=torch.half)), "must return"),
        (lambda m: replace(m, encoding=replace(m.encoding, bits=12)), "must return"),
        (lambda m: m.decode(), "must return"),
    ],
)
def test_a_malformed_result_of_encode_is_refused(spoil, message):
    compressor = tsx.compress(model := models.mlp(), tsx.Quantize(".", 4, grid=spoiled(spoil)))
    before = models.Snapshot(model)
    with pytest.raises(ValueError, match=rf"0: .*Spoiled.encode:? {message}"):
        compressor.pack()
    before.assert_unchanged()


@pytest.mark.parametrize(
    ("spoil", "bits", "packed_bits"),
    [
        (lambda m: replace(m, values=m.values.T.contiguous().T), 4, 4),
        (lambda m: replace(m, values=m.values + 16), 4, None),
        (lambda m: m, 1, None),
        (lambda m: Matrix.of_floats(m.decode()), 4, None),
    ],
    ids=["not contiguous", "codes past the bit width", "1 bit that is no sign", "floats"],
)
@pytest.mark.filterwarnings("ignore:.*packed as floats")
def test_codes_that_a_kernel_would_misread_keep_their_values(spoil, bits, packed_bits):
    layer, x = nn.Linear(32, 16), torch.randn(3, 32)
    compressor = tsx.compress(layer, tsx.Quantize("", bits, grid=spoiled(spoil)))
    expected = layer(x)
    assert_outputs_close(compressor.pack()(x), expected)
    assert tsx.report(layer).layers[0].bits == packed_bits


def test_an_embedding_quantizes_all_rows_if_its_grid_may_look_at_them_all():
    class Centred(FixedStep):
        def encode(self, weight, bits, mask, noise):
            return super().encode(weight - weight.max() / 2, bits, mask, noise)

    layer, ids = nn.Embedding(99, 8), torch.tensor([1, 5])
    tsx.compress(layer, tsx.Quantize("", 8, grid=Centred()))
    assert_identical(layer(ids), layer.effective_weight()[ids])


def test_options_are_saved_whole_or_refused(tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class Listed(FixedStep):
        name = "listed"
        table: tuple = (1, 2)

        @cached_property
        def levels(self):
            return torch.tensor(self.table)

    class Hidden(FixedStep):
        name = "hidden"

        def __init__(self, clip=1.0, **options):
            super().__init__(**options)
            self.clip = clip

    monkeypatch.setitem(GRIDS, "listed", Listed)
    monkeypatch.setitem(GRIDS, "hidden", Hidden)
    path = tmp_path / "layer.safetensors"
    layer = tsx.compress(nn.Linear(8, 4), tsx.Quantize("", 4, grid=Listed(table=(3, 4)))).model
    assert layer.quantization.grid.levels.sum() == 7  # what it caches is no option
    layer.load_state_dict(layer.state_dict())
    tsx.save(layer, path)
    assert [*tsx.load(nn.Linear(8, 4), path).quantization.grid.table] == [3, 4]
    layer = tsx.compress(nn.Linear(8, 4), tsx.Quantize("", 4, grid=Hidden(0.5))).model
    with pytest.raises(ValueError, match="its grid Hidden has options that a file would lose"):
        tsx.save(layer, path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tsx.Quantize(".", 4, grid="fixed_step", rounding="gptq"), "default grid and"),
        (lambda: tsx.Quantize(".", 4, grid=FixedStep(), rounding="stochastic"), "only rounds to"),
        (lambda: tsx.Quantize(".", 4, grid={"type": "fixed_step", "x": 1}), "does not take"),
        (lambda: tsx.Quantize(".", 4, grid="deepspeed"), "use compat.deepspeed"),
        (lambda: tsx.QuantizeActivations(".", grid="fixed_step", static=True), "no static range"),
        (lambda: tsx.QuantizeActivations(".", grid=FixedStep(8)), "leave group_size out"),
        (lambda: GRIDS.register(Halved), "Halved needs a lower-case `name`"),
        (lambda: GRIDS.register(FixedStep), "no other grid has"),
    ],
)
def test_a_combination_with_no_meaning_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()
