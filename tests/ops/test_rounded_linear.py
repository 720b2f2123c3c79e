"""A packed layer's product with a rounded input, which on codes stays in integers."""

import pytest
import torch

from tests.numerics import DTYPES, assert_product_close
from tests.ops.weights import GRIDS, packed_as, random_matrix
from torchsparse_ext.backends.reference.fake_quantize import round_tokens
from torchsparse_ext.formats import (
    Encoding,
    GridParams,
    Matrix,
    NarrowPanels,
    PairedSlices,
    Panels,
    Plain,
    Slices,
)
from torchsparse_ext.ops._packed_linear import try_rounded_linear

ROUNDINGS = [
    GridParams(8, True),
    GridParams(8, False),
    GridParams(4, False),
    GridParams(2, True),
    GridParams(8, True, 2**-6, 128),
    GridParams(8, False, 3 * 2**-8, 40),
]

integer_layouts = pytest.mark.parametrize("kind", [Panels, PairedSlices])


def check(kind, matrix, x, rounding):
    bias = torch.randn(matrix.encoding.rows).to(x.dtype)
    y = try_rounded_linear(x, packed_as(kind, matrix, "cpu"), bias, rounding)
    assert_product_close(y, round_tokens(x, rounding), matrix.decode().T, bias)


@pytest.mark.parametrize("rounding", ROUNDINGS, ids=str)
@pytest.mark.parametrize(
    "grid", [*GRIDS, (8, 128, True), (8, None, False), (7, None, True), (4, 256, False)], ids=str
)
@integer_layouts
def test_integer_product_matches_float64(device, kind, grid, rounding):
    for rows, cols in ((1, 1), (19, 50), (70, 333)):
        matrix = random_matrix(rows, cols, grid, density=0.8)
        for tokens in (0, 1, 3, 23):
            check(kind, matrix, torch.randn(tokens, cols) + 0.5, rounding)


@integer_layouts
@pytest.mark.parametrize("grid", [(4, 256, True), (4, 32, True), (8, None, True)], ids=str)
def test_every_count_of_tokens(device, kind, grid):
    matrix = random_matrix(50, 300, grid, density=0.1)
    for tokens in (*range(1, 20), *range(23, 140, 8), 257):
        check(kind, matrix, torch.randn(tokens, 300), ROUNDINGS[1])


@pytest.mark.parametrize("rounding", ROUNDINGS[:2], ids=str)
@pytest.mark.parametrize(
    "grid", [(3, 32, True), (3, 96, False), (2, 32, False), (2, 64, True)], ids=str
)
def test_narrow_panels(device, grid, rounding):
    matrix = random_matrix(37, 160, grid, density=5)
    for tokens in (1, 2, 4, 5, 30):
        check(NarrowPanels, matrix, torch.randn(tokens, 160), rounding)


@pytest.mark.parametrize("grid", [(4, 32, True), (4, 50, False), (8, None, False)], ids=str)
@pytest.mark.parametrize("outliers", [0, 1, 9, 10, 11, 200])
def test_a_few_tokens_with_levels_beyond_a_signed_byte(device, grid, outliers):
    x = torch.randn(3, 320) / 10
    x[0, torch.randperm(320)[:outliers]], x[2, torch.randperm(320)[:outliers]] = 9.0, -9.0
    for tokens in (1, 3):
        check(Panels, random_matrix(37, 320, grid, density=5), x[:tokens], ROUNDINGS[1])


@integer_layouts
@pytest.mark.parametrize("bits", [4, 7, 8])
@pytest.mark.parametrize("symmetric", [True, False])
def test_sums_on_either_side_of_16_bits_are_exact(device, kind, bits, symmetric):
    """Row r has r extreme codes of one sign, and token t is at level t or -t throughout."""
    top, zero = 2**bits - 1, 2 ** (bits - 1) * symmetric
    is_kept = torch.arange(40) < torch.arange(41)[:, None]
    codes = torch.cat([torch.where(is_kept, top, zero), torch.where(is_kept, 0, zero or top)])
    zero_points = (
        None if symmetric else torch.tensor([0, top]).repeat_interleave(41)[:, None].byte()
    )
    encoding = Encoding(82, 40, torch.float32, bits, 40, symmetric)
    matrix = Matrix(encoding, codes.byte(), torch.ones(82, 1).bfloat16(), zero_points)
    weight, x = packed_as(kind, matrix, "cpu"), torch.arange(256.0)[:, None].expand(-1, 40)
    for sign, zero_point in ((1, 0), (-1, 255)):
        y = try_rounded_linear(sign * x, weight, None, GridParams(8, False, 1.0, zero_point))
        assert torch.equal(y, sign * x @ matrix.decode().T)


@integer_layouts
@pytest.mark.parametrize("rounding", ROUNDINGS, ids=str)
def test_inputs_are_quantized_bit_for_bit_as_in_training(device, kind, rounding):
    encoding = Encoding(64, 64, torch.float32, 4, 64)
    identity = Matrix(encoding, torch.eye(64).byte() + 8, torch.ones(64, 1).bfloat16())
    ties = torch.arange(64.0).expand(4, -1) / 2 + torch.tensor([[0.0], [-16], [-31.5], [96]])
    sizes = torch.logspace(-30, 30, 31)[:, None]
    x = torch.cat([ties, torch.randn(31, 64) * sizes, torch.rand(31, 64) * -sizes])
    y = try_rounded_linear(x, packed_as(kind, identity, "cpu"), None, rounding)
    assert torch.equal(y, round_tokens(x, rounding))


@pytest.mark.parametrize("rounding", ROUNDINGS[::2], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_layout_and_dtype(device, dtype, rounding):
    for kind, grid in (
        (Plain, None),
        (Slices, None),
        (Slices, GRIDS[0]),
        (Panels, GRIDS[0]),
        (PairedSlices, GRIDS[0]),
    ):
        x = torch.randn(140, 9).to(dtype).T
        check(kind, random_matrix(20, 140, grid, dtype), x, rounding)


@pytest.mark.parametrize("bits", [4, 8])
@integer_layouts
@pytest.mark.parametrize("group_size", [64, None])
def test_many_batches_of_tokens_on_several_threads(device, set_threads, kind, bits, group_size):
    set_threads(3)
    check(
        kind, random_matrix(300, 200, (bits, group_size, True)), torch.randn(531, 200), ROUNDINGS[1]
    )


@pytest.mark.parametrize("cols", [32768, 40000])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sign", [1, -1])
@integer_layouts
def test_the_largest_codes_neither_saturate_nor_overflow(device, kind, sign, bits, cols):
    codes, zero_points = torch.full((2, cols), 2**bits - 1), torch.tensor([[0], [2**bits - 1]])
    codes[1] = 0
    encoding = Encoding(2, cols, torch.float32, bits, cols, False)
    matrix = Matrix(encoding, codes.byte(), torch.ones(2, 1).bfloat16(), zero_points.byte())
    weight, rounding = packed_as(kind, matrix, "cpu"), GridParams(8, False)
    for tokens in (1, 9):
        y = try_rounded_linear(torch.full((tokens, cols), sign * 255.0), weight, None, rounding)
        exact = sign * 255.0 * (2**bits - 1) * cols * torch.tensor([1, -1]).expand(tokens, 2)
        torch.testing.assert_close(y, exact, rtol=1e-3, atol=0)  # floats sum 40,000 equal terms


@pytest.mark.parametrize("rounding", ROUNDINGS, ids=str)
@pytest.mark.parametrize("kind", [Panels, Slices, PairedSlices])
def test_a_nan_spoils_its_own_token_and_a_zero_token_gives_zero(device, kind, rounding):
    matrix, x = random_matrix(20, 70, GRIDS[0], density=5), torch.randn(6, 70)
    x[1, 5], x[2] = torch.nan, 0
    y = try_rounded_linear(x, packed_as(kind, matrix, "cpu"), None, rounding)
    assert y[1, 0].isnan() and not y[2].any()
    assert_product_close(y[3:], round_tokens(x[3:], rounding), matrix.decode().T)


def test_a_call_that_needs_gradients_is_turned_away():
    weight = packed_as(Panels, random_matrix(4, 8, GRIDS[0]), "cpu")
    x = torch.randn(2, 8, requires_grad=True)
    assert try_rounded_linear(x, weight, None, ROUNDINGS[0]) is None
