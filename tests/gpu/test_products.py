"""Every row of the table, and what the shared op suite's small weights do not reach."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.machine import TRITON_DEVICE, needs_triton
from tests.gpu.masks import BLOCK, in_blocks
from tests.numerics import assert_product_close
from tests.ops.weights import packed_as, random_matrix
from torchsparse_ext import ops, use_backend
from torchsparse_ext.backends.triton.configs import lookup, table
from torchsparse_ext.formats import Panels
from torchsparse_ext.ops._expert_linear import expert_linear

pytest.importorskip("triton")
from torchsparse_ext.backends.triton import live_tiles, routes, split_k

pytestmark = [pytest.mark.gpu, needs_triton]

masked_outer = torch.ops.torchsparse_ext.masked_outer


def rows_of(kernel):
    rows = {f"row{i}": row for i, row in enumerate(table()) if row.kernel == kernel}
    return pytest.mark.parametrize("row", rows.values(), ids=list(rows))


@pytest.fixture
def force(monkeypatch):
    """Makes the ops run the given row of the table at any size, or cuBLAS for None."""
    return lambda row: monkeypatch.setattr(routes, "choose", lambda *_: row)


@pytest.fixture
def skipping_pays(monkeypatch):
    """Up to half of the tiles, whatever a tuning has found."""

    def rows(*key, skipping):
        found = lookup(*key, skipping)
        return [replace(row, max_live=0.5) for row in found] if skipping else found

    monkeypatch.setattr(routes, "lookup", rows)


def random(row, device, *shape):
    return torch.randn(shape).to(device, {2: torch.bfloat16, 4: torch.float32}[row.itemsize])


def ragged_mask(row, device, spare):
    """Two tiles by five, the last of each cut short; one row of tiles has gaps."""
    tiles = torch.tensor([[1, 0, 0, 1, 1], [0, 1, 1, 1, 0]])
    whole = tiles.bool().repeat_interleave(row.block_n, 0).repeat_interleave(row.block_k, 1)
    return (whole & (torch.rand(whole.shape) < 0.5))[:-spare, :-spare].contiguous().to(device)


# Sizes that 16 divides are compiled with wide, asynchronous loads; the others without.
both_alignments = pytest.mark.parametrize(
    "spare", [pytest.param(16, marks=pytest.mark.sanitized), 5]
)


@rows_of("masked_matmul")
@both_alignments
def test_each_row_of_masked_matmul(device, force, row, spare):
    force(row)
    mask = ragged_mask(row, device, spare)
    weight, bias = random(row, device, *mask.shape), random(row, device, len(mask))
    x = random(row, device, row.max_tokens or row.block_m + 3, mask.shape[1])
    assert_product_close(ops.masked_matmul(x, weight, mask, bias), x, (weight * mask).T, bias)
    grad = random(row, device, 3, len(mask))
    assert_product_close(ops.masked_matmul(grad, weight.T, mask.T), grad, weight * mask)


@rows_of("masked_outer")
@both_alignments
def test_each_row_of_masked_outer(device, force, row, spare):
    force(row)
    mask = ragged_mask(row, device, spare)
    grad, x = (random(row, device, 2 * row.block_m + 3, side) for side in mask.shape)
    assert_product_close(masked_outer(grad, x, mask), grad.T, x, mask=mask)


@rows_of("packed_linear")
@both_alignments
@pytest.mark.parametrize("grid", [(4, 128, True), (8, 256, False)], ids=str)
def test_each_row_of_packed_linear(device, force, row, grid, spare):
    force(row)
    x = random(row, device, min(row.block_m, 64) + 1, 384 - spare)
    matrix = random_matrix(2 * row.block_n - spare, x.shape[1], grid, x.dtype)
    y = ops.packed_linear(x, packed_as(Panels, matrix, device))
    assert_product_close(y, x, matrix.decode().T)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_tiles_that_a_block_mask_empties_are_not_multiplied(device, skipping_pays, dtype):
    """A NaN that meets only empty tiles would spoil any sum that multiplied it by zero."""
    mask = in_blocks([[1, 0, 0], [0, 0, 0], [0, 0, 1]], device)
    shapes = ((5, 3 * BLOCK), mask.shape, (5, 3 * BLOCK))
    x, weight, grad = (torch.randn(shape).to(device, dtype) for shape in shapes)
    middle = torch.arange(3 * BLOCK, device=device) // BLOCK == 1
    spoilt = x.masked_fill(middle, torch.nan).requires_grad_()

    y = ops.masked_matmul(spoilt, weight.requires_grad_(), mask)
    y.backward(grad.masked_fill(middle, torch.nan))
    assert_product_close(y, x, (weight * mask).T)
    assert_product_close(spoilt.grad, grad, weight * mask)
    assert_product_close(weight.grad, grad.T, x, mask=mask)


def test_an_empty_mask_gives_the_bias(device, skipping_pays):
    x, weight, bias = (torch.randn(shape, device=device) for shape in ((3, 70), (90, 70), (90,)))
    y = ops.masked_matmul(x, weight, torch.zeros_like(weight, dtype=torch.bool), bias)
    assert torch.equal(y, bias.expand(3, 90))


def test_a_write_that_torch_does_not_count_costs_no_accuracy(device, skipping_pays):
    mask = in_blocks([[1, 0], [0, 0]], device)
    x, weight = torch.randn(3, 2 * BLOCK, device=device), torch.randn(mask.shape, device=device)
    ops.masked_matmul(x, weight, mask)
    mask.data.fill_(True)
    assert routes.choose("masked_matmul", x, mask).max_live is not None
    assert_product_close(ops.masked_matmul(x, weight, mask), x, weight.T)


def test_lists_longer_than_one_pass(device):
    live = torch.rand(3, 2 * live_tiles.LIST_BLOCK + 7) < 0.3
    lists = live_tiles.list_live(live.to(device, torch.uint8)).tolist()
    for flags, (count, *columns) in zip(live, lists, strict=True):
        assert columns[:count] == flags.nonzero().flatten().tolist()


@pytest.mark.parametrize("skipping", [False, True])
def test_a_split_sum_counts_each_step_and_the_bias_once(device, force, skipping):
    row = replace(table()[0], block_k=64, occupancy=100, max_live=1.0 if skipping else None)
    force(row)
    mask = in_blocks([[1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0]], device, side=64)  # fewer live than parts
    x, weight, bias = (random(row, device, *s) for s in ((3, 704), (64, 704), (64,)))
    assert split_k.split(1, 16 * 64, 11, row, x.device).grid == (1, 5)
    for _ in range(3):  # each launch must leave its counter at zero for the next
        y = ops.masked_matmul(x.normal_(), weight, mask, bias)
        assert_product_close(y, x, (weight * mask).T, bias)


def test_every_tile_is_owned_across_bands(device, force):
    row = replace(table()[0], block_m=16, block_n=64)
    force(row)
    x, weight = random(row, device, 11 * 16 - 1, 16), random(row, device, 3 * 64 - 1, 16)
    mask = torch.rand(weight.shape, device=device) < 0.5
    assert_product_close(ops.masked_matmul(x, weight, mask), x, (weight * mask).T)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("skipping", [False, True])
def test_offsets_beyond_32_bits(device, force, skipping, transposed):
    """Strides that fit 32 bits, whose multiples do not. Almost none of the memory is touched."""
    side, stride = 130, 2**24 + 2**20

    def spread(tensor):
        strides = (1, stride) if transposed else (stride, 1)
        far = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
        return far.copy_(tensor)

    x, mask = torch.randn(side, side).half(), torch.rand(side, side) < 0.5
    far, far_mask = spread(x), spread(mask)
    force(replace(table()[0], block_m=64, block_k=64, max_live=1.0 if skipping else None))
    assert_product_close(ops.masked_matmul(far, far, far_mask), x, (x * mask).T)
    assert_product_close(masked_outer(far, far, far_mask), x.T, x, mask=mask)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_route_through_cublas(device, force, transposed):
    force(None)
    x, bias = torch.randn(9, 50, device=device, requires_grad=True), torch.randn(20, device=device)
    weight = torch.randn(50, 20, device=device).T
    weight = (weight if transposed else weight.contiguous()).requires_grad_()
    mask, grad = torch.rand(20, 50, device=device) < 0.5, torch.randn(9, 20, device=device)
    y = ops.masked_matmul(x, weight, mask, bias)
    y.backward(grad)
    assert_product_close(y, x, (weight * mask).T, bias)
    assert_product_close(x.grad, grad, weight * mask)
    assert_product_close(weight.grad, grad.T, x, mask=mask)

    matrix = random_matrix(20, 50, (4, 32, False))
    y = ops.packed_linear(x, packed_as(Panels, matrix, device), bias)
    assert_product_close(y, x, matrix.decode().T, bias)


@pytest.mark.sanitized
@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize(("grid", "rows"), [((4, 32, False), 16), ((8, 128, True), 80)], ids=str)
def test_each_token_meets_its_own_expert(backend, grid, rows):
    matrix = random_matrix(3 * rows, 300, grid, torch.float16)
    packed, x = packed_as(Panels, matrix, TRITON_DEVICE), torch.randn(4, 300).half()
    chosen = torch.tensor([2, 0, 1, 3], device=TRITON_DEVICE)  # the last is clamped
    with use_backend(backend):
        y = expert_linear(x.to(TRITON_DEVICE), packed.data, packed.layout, chosen, 3)
    for token, expert in enumerate([2, 0, 1, 2]):
        assert_product_close(y[token], x[token], matrix.decode().chunk(3)[expert].T)


def test_experts_that_split_a_panel_or_the_rows_are_refused(device):
    packed = packed_as(Panels, random_matrix(48, 32, (4, 32, True)), device)
    operands = torch.ones(1, 32, device=device), packed.data, packed.layout
    chosen = torch.zeros(1, dtype=torch.int64, device=device)
    with pytest.raises(RuntimeError, match="24 rows do not fill whole panels"):
        expert_linear(*operands, chosen, 2)
    with pytest.raises(ValueError, match="48 rows must divide among the experts"):
        expert_linear(*operands, chosen, 5)


def test_float64_is_refused_by_name(device):
    x = torch.ones(2, 2, dtype=torch.float64, device=device)
    with pytest.raises(RuntimeError, match=r"triton backend cannot run masked_matmul.*float64"):
        ops.masked_matmul(x, x, x.bool())
