import pytest
import torch

import torchsparse_ext as tsx
from tests.numerics import DTYPES, assert_product_close
from torchsparse_ext import ops


def operands(device, dtype, batch, rows, cols):
    x, weight, bias = (
        torch.randn(shape).to(device, dtype).requires_grad_()
        for shape in ((*batch, cols), (rows, cols), (rows,))
    )
    return x, weight, torch.rand(rows, cols, device=device) < 0.4, bias


@pytest.mark.parametrize(("rows", "cols"), [(1, 1), (19, 50), (64, 96)])
@pytest.mark.parametrize("batch", [(), (0,), (1,), (3, 11)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_output_and_gradients_match_float64(device, dtype, batch, rows, cols):
    x, weight, mask, bias = operands(device, dtype, batch, rows, cols)
    y = ops.masked_matmul(x, weight, mask, bias)
    grad = torch.randn_like(y)
    y.backward(grad)

    assert y.shape == (*batch, rows) and y.dtype == dtype
    inputs, grads = x.reshape(-1, cols), grad.reshape(-1, rows)
    assert_product_close(y.reshape(-1, rows), inputs, (weight * mask).T, bias)
    assert_product_close(x.grad.reshape(-1, cols), grads, weight * mask)
    assert_product_close(weight.grad, grads.T, inputs, mask=mask)
    assert_product_close(bias.grad[None], torch.ones(1, len(grads)), grads)


def test_strided_operands(device):
    x, weight = torch.randn(40, 9, device=device).T[:, ::2], torch.randn(20, 13, device=device).T
    mask, bias = torch.rand(26, 20, device=device)[::2] < 0.5, torch.randn(26, device=device)[::2]
    assert_product_close(ops.masked_matmul(x, weight, mask, bias), x, (weight * mask).T, bias)


def test_a_masked_nan_does_no_harm(device):
    x, weight, mask, _ = operands(device, torch.float32, (3,), 8, 8)
    spoilt = weight.masked_fill(~mask, torch.nan)
    assert torch.equal(ops.masked_matmul(x, spoilt, mask), ops.masked_matmul(x, weight, mask))


def test_autocast_applies_as_it_does_to_linear(device):
    x, weight, mask, bias = operands(device, torch.float32, (5,), 8, 16)
    with torch.autocast(device, torch.bfloat16):
        y = ops.masked_matmul(x, weight, mask, bias)
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and weight.grad.dtype == torch.float32
    assert_product_close(y, x.bfloat16(), (weight * mask).T.bfloat16(), bias.bfloat16())


def test_first_and_second_derivatives_match_finite_differences():
    inputs = operands("cpu", torch.float64, (2, 3), 4, 5)
    with tsx.use_backend("reference"):
        assert torch.autograd.gradcheck(ops.masked_matmul, inputs)
        assert torch.autograd.gradgradcheck(ops.masked_matmul, inputs)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": torch.ones(2, 5)}, ValueError, "in_features = 4"),
        ({"weight": torch.ones(3, 4).half()}, TypeError, "weight must be float32"),
        ({"weight": torch.ones(4)}, ValueError, "out_features, in_features"),
        ({"mask": torch.ones(3, 4)}, TypeError, "mask must be bool"),
        ({"mask": torch.ones(4, 3).bool()}, ValueError, r"mask must have shape \[3, 4\]"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \[3\]"),
        ({"weight": torch.ones(3, 4, device="meta")}, ValueError, "one device"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    good = {"x": torch.ones(2, 4), "weight": torch.ones(3, 4), "mask": torch.ones(3, 4).bool()}
    with pytest.raises(error, match=message):
        ops.masked_matmul(**good | options)
