from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.numerics import DTYPES, assert_identical, assert_product_close
from tests.ops.test_fake_quantize import edge_groups
from tests.ops.weights import CASES, case_name, packed_as, random_matrix
from torchsparse_ext import ops
from torchsparse_ext.formats import Matrix, Panels, Slices
from torchsparse_ext.ops._fake_quantize import quantize
from torchsparse_ext.ops._packed_lookup import packed_lookup

every_case = pytest.mark.parametrize("case", CASES, ids=case_name)
both_layouts = pytest.mark.parametrize("kind", [Slices, Panels])


@every_case
@pytest.mark.parametrize(("rows", "cols"), [(1, 1), (19, 50), (300, 333)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_product_matches_float64(device, dtype, rows, cols, case):
    matrix = random_matrix(rows, cols, case[1], dtype)
    weight, bias = packed_as(case[0], matrix, device), torch.randn(rows).to(device, dtype)
    for tokens in (0, 1, 2, 3, 7, 50):
        x = torch.randn(tokens, cols).to(device, dtype)
        assert_product_close(ops.packed_linear(x, weight, bias), x, matrix.decode().T, bias)


@both_layouts
def test_every_width_of_token_block(device, kind):
    matrix = random_matrix(70, 150, (4, 128, True))
    weight = packed_as(kind, matrix, device)
    for tokens in (*range(1, 14), *range(16, 50, 4), 97, 200, 401):
        x = torch.randn(tokens, 150, device=device)
        assert_product_close(ops.packed_linear(x, weight), x, matrix.decode().T)


@every_case
@pytest.mark.parametrize(("rows", "cols"), [(1, 1), (19, 50), (530, 333)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_packing_is_byte_for_byte_the_reference_and_reversible(device, dtype, rows, cols, case):
    matrix = random_matrix(rows, cols, case[1], dtype)
    weight = packed_as(case[0], matrix, device)
    assert torch.equal(weight.data.cpu(), case[0](matrix.encoding).pack(matrix))
    assert torch.equal(packed_as(case[0], matrix.sparse(), device).data, weight.data)
    assert_identical(weight.matrix().values, matrix.values)
    assert_identical(weight.matrix().decode(), matrix.decode())
    assert_identical(weight.decode(), matrix.decode())


@every_case
def test_lookup_returns_the_rows(device, case):
    matrix = random_matrix(300, 140, case[1])
    weight = packed_as(case[0], matrix, device)
    ids = torch.randint(300, (6, 5))
    for indices in (ids, ids.T.int(), ids[0, 0], ids[:0]):
        rows = packed_lookup(indices.to(device), weight.data, weight.layout)
        assert_identical(rows, matrix.decode()[indices])


@both_layouts
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_tiny_and_huge_groups_decode_exactly(device, dtype, symmetric, kind):
    matrix = quantize(edge_groups(dtype), 4, None, symmetric, None)
    assert_identical(packed_as(kind, matrix, device).decode(), matrix.decode())


def test_a_weight_of_zeros_gives_the_bias(device):
    weight = packed_as(Slices, Matrix.of_floats(torch.zeros(9, 20)), device)
    x, bias = torch.randn(5, 20, device=device), torch.randn(9, device=device)
    for tokens in (1, 5):
        assert torch.equal(ops.packed_linear(x[:tokens], weight, bias), bias.expand(tokens, 9))


@both_layouts
def test_any_shape_and_strides(device, kind):
    matrix = random_matrix(20, 30, (4, 16, True))
    weight, bias = packed_as(kind, matrix, device), torch.randn(40, device=device)[::2]
    base = torch.randn(60, 4, 5, device=device).permute(2, 1, 0)
    for x in (base[..., ::2], base[0, 0, 1:31], base[:1, :, :30].expand(3, -1, -1)):
        y = ops.packed_linear(x, weight, bias)
        assert y.shape == (*x.shape[:-1], 20)
        assert_product_close(y.reshape(-1, 20), x.reshape(-1, 30), matrix.decode().T, bias)


@both_layouts
@pytest.mark.parametrize("tokens", [1, 3, 130])
def test_a_nan_in_one_token_reaches_no_other_token_or_call(device, tokens, kind):
    matrix = random_matrix(40, 70, (4, 50, True))
    weight, x = packed_as(kind, matrix, device), torch.randn(tokens + 1, 70, device=device)
    ops.packed_linear(torch.full_like(x, torch.nan), weight)
    x[0] = torch.nan
    assert_product_close(ops.packed_linear(x, weight)[1:], x[1:], matrix.decode().T)


@both_layouts
@pytest.mark.parametrize("tokens", [1, 100])
def test_threads_change_nothing(device, set_threads, request, tokens, kind):
    if "native" not in request.node.name:
        pytest.skip("only the native kernels promise the same bits on any thread count")
    weight = packed_as(kind, random_matrix(1100, 600, (4, 128, True)), device)
    x = torch.randn(tokens, 600, device=device)
    set_threads(1)
    expected = ops.packed_linear(x, weight)
    set_threads(3)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: ops.packed_linear(x, weight), range(6)))
    assert all(torch.equal(result, expected) for result in results)


@both_layouts
def test_gradients_reach_the_input_and_the_bias(device, kind):
    matrix = random_matrix(20, 30, (4, 16, True))
    x = torch.randn(6, 30, device=device, requires_grad=True)
    bias, grad = torch.randn(20, device=device, requires_grad=True), torch.randn(6, 20)
    ops.packed_linear(x, packed_as(kind, matrix, device), bias).backward(grad.to(device))
    assert_product_close(x.grad, grad, matrix.decode())
    assert_product_close(bias.grad[None], torch.ones(1, 6), grad)


@pytest.mark.parametrize("case", CASES[:3], ids=case_name)
def test_autocast_applies_as_it_does_to_linear(device, case):
    matrix, x = random_matrix(20, 30, case[1]), torch.randn(6, 30, device=device)
    weight = packed_as(case[0], matrix, device)
    with torch.autocast(device, torch.bfloat16):
        y = ops.packed_linear(x, weight)
    assert y.dtype == torch.bfloat16
    assert_product_close(y, x.bfloat16(), matrix.decode().T)


def test_bad_arguments_are_named():
    weight = packed_as(Slices, random_matrix(3, 4, None), "cpu")
    with pytest.raises(ValueError, match=r"in_features = 4, found shape \[2, 5\]"):
        ops.packed_linear(torch.ones(2, 5), weight)
    with pytest.raises(TypeError, match="must be float32, found float16"):
        ops.packed_linear(torch.ones(2, 4).half(), weight)
    with pytest.raises(ValueError, match=r"bias must have shape \[3\]"):
        ops.packed_linear(torch.ones(2, 4), weight, torch.ones(4))
    with pytest.raises(ValueError, match="does not hold a weight"):
        torch.ops.torchsparse_ext.packed_linear(torch.ones(4), weight.data[:9], weight.layout, None)
    for index in (-1, 3):
        with pytest.raises(IndexError, match=f"index {index} is outside the weight's 3 rows"):
            packed_lookup(torch.tensor([0, index]), weight.data, weight.layout)
