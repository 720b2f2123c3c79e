"""Masked products whose mask is sparse enough for the CPU's sparse kernels."""

import gc

import pytest
import torch

from tests.numerics import DTYPES, assert_product_close
from torchsparse_ext import ops, use_backend
from torchsparse_ext.backends.native import extension
from torchsparse_ext.backends.native.cpu import mask_cache
from torchsparse_ext.ops._masked_matmul import pruned_matmul


@pytest.fixture(autouse=True)
def small_weights_go_sparse(monkeypatch):
    monkeypatch.setattr(mask_cache, "WEIGHTS_FROM", 1)


@pytest.fixture
def indexes_made(monkeypatch):
    if extension.FAILURE is not None:
        pytest.skip(extension.FAILURE)
    made, make = [], mask_cache._make_index
    monkeypatch.setattr(mask_cache, "_make_index", lambda *a: made.append(a[1:]) or make(*a))
    with use_backend("native"):
        yield made


def operands(tokens, rows, cols, dtype=torch.float32):
    """The mask has rows of very different fullness, an empty one and a full one among them."""
    x, weight, bias = (
        torch.randn(shape).to(dtype).requires_grad_()
        for shape in ((tokens, cols), (rows, cols), (rows,))
    )
    mask = torch.rand(rows, cols) < 0.3 * torch.rand(rows, 1)
    mask[rows // 2], mask[0] = False, True
    return x, weight, mask, bias


def check_step(x, weight, mask, bias, product=ops.masked_matmul, grad_mask=True):
    y = product(x, weight, mask, bias)
    grad = torch.randn_like(y)
    grad_x, grad_weight = torch.autograd.grad(y, (x, weight), grad)
    kept = torch.where(mask, weight, 0)
    assert_product_close(y, x, kept.T, bias)
    assert_product_close(grad_x, grad, kept)
    assert_product_close(grad_weight, grad.T, x, mask=mask if grad_mask else None)


@pytest.mark.parametrize(("rows", "cols"), [(19, 50), (300, 333), (64, 1100)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_all_three_products_match_float64(device, dtype, rows, cols):
    for tokens in (0, 1, 7, 100):
        check_step(*operands(tokens, rows, cols, dtype))


def test_every_width_of_token_block(device):
    for tokens in range(2, 53, 4):
        check_step(*operands(tokens, 40, 140))


def test_transposed_and_strided_operands(device):
    x, weight, mask, bias = operands(9, 270, 140)
    for lay_out in (lambda t: t.T.contiguous().T, lambda t: t.repeat_interleave(2, 1)[:, ::2]):
        check_step(x, lay_out(weight), mask, bias)
        check_step(lay_out(x), weight, lay_out(mask), bias)


def test_an_empty_mask_and_masked_nans(device):
    x, weight, mask, bias = operands(5, 20, 30)
    check_step(x, weight.masked_fill(~mask, torch.nan).detach().requires_grad_(), mask, bias)
    check_step(x, weight, torch.zeros_like(mask), bias)


@pytest.mark.parametrize("dense_gradient", [False, True])
def test_a_weight_that_is_pruned_already(device, dense_gradient):
    x, weight, mask, bias = operands(20, 40, 140)

    def product(x, weight, mask, bias):
        pruned = weight - (weight * ~mask).detach() if dense_gradient else weight * mask
        return pruned_matmul(x, pruned, mask, bias, dense_gradient)

    check_step(x, weight, mask, bias, product, grad_mask=not dense_gradient)


@pytest.mark.parametrize(
    "change",
    [
        lambda mask: mask[3].logical_not_(),
        lambda mask: mask.data[-1, -1].logical_not_(),
        lambda mask: mask.numpy().__setitem__(5, mask.numpy()[6]),
    ],
    ids=["in place", "through data", "through numpy"],
)
def test_a_changed_mask_is_never_stale(device, change):
    x, weight, mask, bias = operands(5, 20, 70)
    check_step(x, weight, mask, bias)
    change(mask)
    check_step(x, weight, mask, bias)


def test_views_of_one_storage_are_told_apart(device):
    flat = torch.rand(2 * 24 * 48) < 0.2
    for mask in (flat[:1152].view(24, 48), flat[:1152].view(48, 24), flat[1152:].view(48, 24)):
        x, weight, _, bias = operands(5, *mask.shape)
        check_step(x, weight, mask, bias)


def test_thread_count_changes_nothing(device, set_threads, request):
    if "native" not in request.node.name:
        pytest.skip("only the native kernels promise the same bits on any thread count")
    x, weight, mask, bias = operands(100, 600, 500)
    results = []
    for threads in (1, 3):
        set_threads(threads)
        y = ops.masked_matmul(x, weight, mask.clone(), bias)
        results.append((y, *torch.autograd.grad(y, (x, weight), y)))
    assert all(map(torch.equal, *results))


def test_indexes_are_made_once_for_each_mask_and_go_with_it(indexes_made):
    gc.collect()
    held, (x, weight, mask, bias) = len(mask_cache._cache), operands(5, 20, 70)
    for _ in range(3):
        check_step(x, weight, mask, bias)
    assert indexes_made == [(20, 70, False), (70, 20, True)]
    mask[1] = False
    check_step(x, weight, mask, bias)
    assert len(indexes_made) == 4 and len(mask_cache._cache) == held + 1
    del mask
    gc.collect()
    assert len(mask_cache._cache) == held


def test_a_full_mask_stays_on_blas(indexes_made):
    x, weight, _, bias = operands(5, 20, 70)
    check_step(x, weight, torch.rand(20, 70) < 0.7, bias)
    assert not indexes_made
