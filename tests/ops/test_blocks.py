"""The layout for 4x1 blocks, and the choice between the layouts."""

import pytest
import torch

from tests.numerics import DTYPES, assert_identical, assert_product_close
from tests.ops.weights import GRIDS, encoded, packed_as, random_matrix
from torchsparse_ext import ops
from torchsparse_ext.formats import (
    BlockSlices,
    NarrowPanels,
    PairedSlices,
    Panels,
    Plain,
    Slices,
    choose_layout,
)
from torchsparse_ext.ops._fake_quantize import quantize


def block_matrix(rows, cols, grid, dtype=torch.float32, density=0.2, height=4):
    """With some zeros inside the blocks too, as rounding leaves them."""
    blocks = (torch.rand(rows // height, cols) < density).repeat_interleave(height, 0)
    mask = blocks & (torch.rand(rows, cols) < 0.95)
    weight = torch.where(mask, (1 + torch.rand(rows, cols)) * torch.randn(rows, cols).sign(), 0).to(
        dtype
    )
    return encoded(weight, grid, mask)


@pytest.mark.parametrize("grid", [None, *GRIDS], ids=str)
@pytest.mark.parametrize(("rows", "cols"), [(4, 1), (20, 50), (300, 333)])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_packing_and_product(device, dtype, rows, cols, grid):
    matrix = block_matrix(rows, cols, grid, dtype)
    weight, bias = packed_as(BlockSlices, matrix, device), torch.randn(rows).to(dtype)
    assert torch.equal(weight.data, BlockSlices(matrix.encoding).pack(matrix))
    assert_identical(weight.matrix().values, matrix.values)
    assert_identical(weight.decode(), matrix.decode())
    for tokens in (1, 7, 50):
        x = torch.randn(tokens, cols).to(dtype)
        assert_product_close(ops.packed_linear(x, weight, bias), x, matrix.decode().T, bias)


@pytest.mark.parametrize("tokens", [1, 2])
def test_values_that_follow_an_odd_last_slice_do_no_harm_as_columns(device, tokens):
    """16 lanes read one step too many. `make test-sanitized` sees where 255 then points."""
    matrix = quantize(torch.ones(8, 1), 8, None, True, None)
    assert (matrix.values > 250).all()
    weight, x = packed_as(BlockSlices, matrix, device), torch.randn(tokens, 1)
    assert_product_close(ops.packed_linear(x, weight), x, matrix.decode().T)


def test_every_width_of_token_block(device):
    matrix = block_matrix(68, 150, GRIDS[0])
    weight = packed_as(BlockSlices, matrix, device)
    for tokens in range(2, 53, 4):
        x = torch.randn(tokens, 150)
        assert_product_close(ops.packed_linear(x, weight), x, matrix.decode().T)


@pytest.mark.parametrize(
    ("grid", "density", "height", "rounds_input", "expected"),
    [
        (None, 0.9, 1, False, Plain),
        (None, 0.3, 1, False, Slices),
        (None, 0.3, 8, False, BlockSlices),
        (None, 0.3, 2, False, Slices),
        (GRIDS[0], 0.7, 1, False, Panels),
        (GRIDS[0], 0.9, 4, False, Panels),
        (GRIDS[0], 0.3, 1, False, Slices),
        (GRIDS[0], 0.5, 1, True, Panels),
        (GRIDS[0], 0.3, 1, True, PairedSlices),
        (GRIDS[1], 0.05, 1, True, Slices),
        ((3, 32, True), 0.9, 1, False, NarrowPanels),
        ((3, 48, True), 0.9, 1, False, Panels),
        (GRIDS[0], 0.1, 4, False, BlockSlices),
    ],
)
def test_the_layout_follows_the_zeros(grid, density, height, rounds_input, expected):
    matrix = block_matrix(128, 256, grid, density=density, height=height)
    for form in (matrix, matrix.sparse()):
        assert type(choose_layout(form, form.count_nonzero(), rounds_input)) is expected


@pytest.mark.parametrize(("has_byte_products", "expected"), [(False, PairedSlices), (True, Panels)])
def test_byte_products_keep_codes_dense_for_longer(has_byte_products, expected):
    matrix = block_matrix(128, 256, GRIDS[2], density=0.27, height=1)
    assert type(choose_layout(matrix, matrix.count_nonzero(), True, has_byte_products)) is expected


@pytest.mark.parametrize("has_byte_products", [False, True])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("group_size", [16, 32, 64, 128, 256, None])
@pytest.mark.parametrize("bits", [4, 8])
def test_paired_slices_cost_little_memory(bits, group_size, symmetric, has_byte_products):
    weight, chosen = torch.randn(64, 768), {}
    for sparsity in (0.5, 0.62, 0.66, 0.7, 0.75, 0.81, 0.88, 0.9, 0.95, 0.99):
        mask = weight.abs() > weight.abs().quantile(sparsity)
        matrix = quantize(weight, bits, group_size, symmetric, mask)
        layout = choose_layout(matrix, matrix.count_nonzero(), True, has_byte_products)
        other = Slices if sparsity > (0.87 if has_byte_products else 0.8) else Panels
        assert len(layout.pack(matrix)) <= 1.2 * len(other(matrix.encoding).pack(matrix)), sparsity
        chosen[sparsity] = type(layout)
    assert chosen[0.5] is Panels
    if (group_size or 768) >= 128:
        assert chosen[0.9 if bits == 8 else 0.7] is PairedSlices


@pytest.mark.parametrize(
    "grid", [(3, 32, True), (3, 96, False), (2, 64, False), (2, None, True), (1, 32, True)], ids=str
)
@pytest.mark.parametrize(("rows", "cols"), [(1, 96), (37, 160), (100, 1024)])
def test_narrow_panels_take_only_their_own_bits(device, rows, cols, grid):
    matrix = random_matrix(rows, cols, grid, density=5)
    weight, layout = packed_as(NarrowPanels, matrix, device), NarrowPanels(matrix.encoding)
    assert layout.view(weight.data, "words").nbytes * 8 == layout.panels * 16 * cols * max(
        grid[0], 2
    )
    assert torch.equal(weight.data, layout.pack(matrix))
    assert_identical(weight.matrix().values, matrix.values)
    assert_identical(weight.decode(), matrix.decode())
    for tokens in (1, 3, 7, 50):
        x = torch.randn(tokens, cols)
        assert_product_close(ops.packed_linear(x, weight), x, matrix.decode().T)
