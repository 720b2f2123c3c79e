"""Past 2^31 elements, where a 32-bit index would wrap. Run with `--huge`.

Each tensor repeats a small one a prime number of rows high, so the answer is known, and an index
that wraps by a power of two lands on other values.
"""

from dataclasses import replace

import pytest
import torch

import torchsparse_ext as tsx
from tests.numerics import assert_product_close
from tests.ops.weights import packed_as
from torchsparse_ext import ops
from torchsparse_ext.formats import GridParams, Matrix, Panels, Slices
from torchsparse_ext.formats.stored import from_stored, to_stored
from torchsparse_ext.ops._fake_quantize import quantize
from torchsparse_ext.ops._packed_linear import try_rounded_linear
from torchsparse_ext.ops._packed_lookup import packed_lookup
from torchsparse_ext.ops._packed_weight import PackedWeight

ROWS, COLS, REPEATS = 251, 32768, 263
assert ROWS * COLS * (REPEATS - 1) > 2**31


@pytest.fixture(autouse=True)
def only_if_asked(request):
    if not request.config.getoption("huge"):
        pytest.skip("needs 10 GB of memory; pass --huge")
    with tsx.use_backend("native"):
        yield


def assert_repeats(huge, small):
    assert all(torch.equal(part, small) for part in huge.view(-1, *small.shape))


def repeated(small):
    arrays = (small.values, small.scales, small.zero_points, small.bitmask)
    tiled = (None if array is None else torch.cat([array] * REPEATS) for array in arrays)
    return Matrix(replace(small.encoding, rows=ROWS * REPEATS), *tiled)


def assert_computes(weight, small):
    dense, last = small.decode(), torch.arange(ROWS) + ROWS * (REPEATS - 1)
    assert torch.equal(packed_lookup(last, weight.data, weight.layout), dense)
    for tokens in (1, 5):
        x = torch.randint(-127, 128, (tokens, COLS)).to(dense.dtype)  # exact in 8 bits
        rounded = try_rounded_linear(x, weight, None, GridParams(8, True))
        for y in (ops.packed_linear(x, weight), rounded):
            y = y.view(tokens, REPEATS, ROWS).transpose(0, 1).contiguous()
            assert_product_close(y[0], x, dense.T)
            torch.testing.assert_close(y, y[:1].expand_as(y))


@pytest.mark.parametrize("threads", [1, 2])
def test_top_k_of_all_with_the_last_tie_past_2_to_the_31(set_threads, threads):
    set_threads(threads)
    small = torch.randn(ROWS, COLS).bfloat16()
    at_least, above = small >= -3, small > -3
    k = (REPEATS - 1) * int(at_least.sum()) + int(above.sum())
    assert k > 2**31 and not torch.equal(at_least, above)
    mask = ops.topk_mask(small.repeat(REPEATS, 1), k)
    assert_repeats(mask[:-ROWS], at_least)
    assert torch.equal(mask[-ROWS:], above)


def test_top_k_by_rows_and_n_of_m():
    small = torch.randn(ROWS, COLS).bfloat16()
    scores = small.repeat(REPEATS, 1)
    for op in (lambda s: ops.topk_mask(s, 999, dim=1), lambda s: ops.nm_mask(s, 2, 4)):
        with tsx.use_backend("reference"):
            expected = op(small)
        assert_repeats(op(scores), expected)


def test_dense_codes_quantize_pack_and_compute():
    x = torch.randn(ROWS, COLS).bfloat16()
    small, huge = (quantize(t, 8, 128, False, None) for t in (x, x.repeat(REPEATS, 1)))
    assert_repeats(huge.values, small.values)
    assert_repeats(huge.scales, small.scales)
    weight = packed_as(Panels, huge, "cpu")
    assert weight.data.numel() > 2**31
    assert_computes(weight, small)


def test_more_than_2_to_the_31_entries_in_slices():
    codes = quantize(torch.randn(ROWS, COLS), 4, 128, True, None)
    everywhere = torch.full((ROWS, COLS // 8), 255, dtype=torch.uint8)
    small = replace(codes, values=codes.values.flatten(), bitmask=everywhere)
    assert_computes(packed_as(Slices, repeated(small), "cpu"), small)


def test_a_sparse_weight_packs_and_survives_a_files_encoding(set_threads):
    set_threads(2)
    small = quantize(torch.randn(ROWS, COLS), 4, 128, True, torch.rand(ROWS, COLS) < 0.01)
    weight = PackedWeight(repeated(small))
    weight = PackedWeight(from_stored(weight.encoding, to_stored(weight.matrix())))
    assert weight.layout.startswith("slices")
    assert_computes(weight, small)
