"""A packed layer's product with a rounded input, which on dense codes stays in integers."""

import pytest
import torch

from tests.numerics import DTYPES, assert_product_close
from tests.ops.weights import GRIDS, packed_as, random_matrix
from torchsparse_ext.backends.reference.fake_quantize import round_tokens
from torchsparse_ext.formats import Encoding, GridParams, Matrix, Panels, Plain, Slices
from torchsparse_ext.ops._packed_linear import try_rounded_linear

ROUNDINGS = [
    GridParams(8, True),
    GridParams(8, False),
    GridParams(4, False),
    GridParams(2, True),
    GridParams(8, True, 2**-6, 128),
    GridParams(8, False, 3 * 2**-8, 40),
]


def check(kind, matrix, x, rounding):
    bias = torch.randn(matrix.encoding.rows).to(x.dtype)
    y = try_rounded_linear(x, packed_as(kind, matrix, "cpu"), bias, rounding)
    assert_product_close(y, round_tokens(x, rounding), matrix.decode().T, bias)


@pytest.mark.parametrize("rounding", ROUNDINGS, ids=str)
@pytest.mark.parametrize("grid", [*GRIDS, (8, 128, True), (8, None, False)], ids=str)
def test_integer_product_matches_float64(device, grid, rounding):
    for rows, cols in ((1, 1), (19, 50), (70, 333)):
        matrix = random_matrix(rows, cols, grid, density=0.8)
        for tokens in (0, 1, 3, 23):
            check(Panels, matrix, torch.randn(tokens, cols) + 0.5, rounding)


@pytest.mark.parametrize("rounding", ROUNDINGS[::2], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_layout_and_dtype(device, dtype, rounding):
    for kind, grid in ((Plain, None), (Slices, None), (Slices, GRIDS[0]), (Panels, GRIDS[0])):
        x = torch.randn(140, 9).to(dtype).T
        check(kind, random_matrix(20, 140, grid, dtype), x, rounding)


@pytest.mark.parametrize("bits", [4, 8])
def test_many_batches_of_tokens_on_several_threads(device, set_threads, bits):
    set_threads(3)
    check(Panels, random_matrix(100, 200, (bits, 64, True)), torch.randn(531, 200), ROUNDINGS[1])


@pytest.mark.parametrize("cols", [32768, 40000])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_neither_saturate_nor_overflow(device, sign, bits, cols):
    codes, zero_points = torch.full((2, cols), 2**bits - 1), torch.tensor([[0], [2**bits - 1]])
    codes[1] = 0
    encoding = Encoding(2, cols, torch.float32, bits, cols, False)
    matrix = Matrix(encoding, codes.byte(), torch.ones(2, 1).bfloat16(), zero_points.byte())
    weight, rounding = packed_as(Panels, matrix, "cpu"), GridParams(8, False)
    for tokens in (1, 9):
        y = try_rounded_linear(torch.full((tokens, cols), sign * 255.0), weight, None, rounding)
        exact = sign * 255.0 * (2**bits - 1) * cols * torch.tensor([1, -1]).expand(tokens, 2)
        torch.testing.assert_close(y, exact, rtol=1e-3, atol=0)  # floats sum 40,000 equal terms


@pytest.mark.parametrize("rounding", ROUNDINGS, ids=str)
@pytest.mark.parametrize("kind", [Panels, Slices])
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
