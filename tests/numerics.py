"""Float tolerances, all derived here from the dtype and the length of the sum."""

import math

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def assert_product_close(actual, a, b, bias=None, *, mask=None):
    """`actual` is a @ b + bias to rounding, judged against float64 element by element."""
    a, b = a.detach().cpu().double(), b.detach().cpu().double()
    shift = 0 if bias is None else bias.detach().cpu().double()
    exact = a @ b + shift
    # Operands and result may each be rounded once to the dtype; the sum is made in float32.
    size = a.norm(dim=-1, keepdim=True) * b.norm(dim=0)
    terms = (a.square() @ b.square()).sqrt()
    finfo, eps32 = torch.finfo(actual.dtype), torch.finfo(torch.float32).eps
    bound = finfo.eps * (exact.abs() + abs(shift) + 3 * terms) + finfo.smallest_normal * finfo.eps
    bound += 4 * eps32 * size * math.log2(a.shape[-1] + 2)
    if mask is not None:
        exact, bound = exact * mask.cpu(), bound * mask.cpu()
    assert actual.shape == exact.shape
    error = (actual.detach().cpu().double() - exact).abs()
    assert (error <= bound).all(), f"off by {(error / bound).nan_to_num(0).max():.3g} tolerances"


def assert_outputs_close(actual, expected):
    """Two ways through the same small float32 model."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def assert_identical(actual, expected):
    """Equal in dtype, shape and value, NaN included."""
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)
