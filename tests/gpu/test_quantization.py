"""The corners of the quantization kernels that the shared op suite does not reach."""

import math

import pytest
import torch

import torchsparse_ext as tsx
from tests.gpu.machine import needs_triton
from tests.numerics import DTYPES, assert_identical
from tests.ops.test_fake_quantize import reference
from tests.ops.weights import packed_as, random_matrix
from torchsparse_ext import ops
from torchsparse_ext.formats import Panels
from torchsparse_ext.ops._apply_mask import apply_mask
from torchsparse_ext.ops._full_range_fake_quantize import (
    full_range_fake_quantize,
    full_range_quantize,
)

pytestmark = [pytest.mark.gpu, needs_triton]


@pytest.mark.parametrize(("bits", "symmetric"), [(1, True), (2, True), (4, True), (4, False)])
def test_groups_wider_than_a_tile(device, bits, symmetric):
    x, mask = torch.randn(2, 20_011, device=device), torch.rand(2, 20_011, device=device) < 0.5
    x[0, 17_000], mask[0, 17_000] = 9, True  # a range that only the last chunk knows
    options = {"symmetric": symmetric, "mask": mask}
    actual = ops.fake_quantize(x, bits, 17_001, **options)
    assert_identical(actual, reference(x, bits, 17_001, **options))


@pytest.mark.parametrize("exponent", [-133, -126, -65, -64, 0, 113])
def test_the_shared_reciprocal_rounds_as_division_does(device, exponent):
    """Every significand of a scale, with weights on and beside every boundary between codes."""
    scales = (torch.arange(128, 256).double() * 2.0**exponent).float()[:, None]
    halves = (torch.arange(127) + 0.5) * scales
    beside = [halves.nextafter(torch.tensor(end)) for end in (0.0, torch.inf)]
    x = torch.cat([127 * scales, halves, *beside], 1).to(device)
    assert_identical(ops.fake_quantize(x, 8, None), reference(x, 8, None))


@pytest.mark.sanitized
def test_ragged_and_unaligned_tensors(device):
    x = torch.randn(1 + 37 * 333).to(device, torch.float16)[1:].view(37, 333)
    mask = (torch.rand(3 + 37 * 333, device=device) < 0.5)[3:].view(37, 333)
    assert_identical(ops.fake_quantize(x, 4, 128, mask=mask), reference(x, 4, 128, mask=mask))
    assert_identical(apply_mask(x, mask), x * mask)
    matrix = random_matrix(37, 333, (4, 50, False))
    assert_identical(packed_as(Panels, matrix, device).decode(), matrix.decode())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("bits", "group_size"), [(0, 32), (2, 7), (4, 32), (8, 32), (8, None)])
def test_the_full_range_grid(device, bits, group_size, dtype):
    """Rows from the smallest magnitudes to the largest, with ties between signs, and a NaN."""
    finfo = torch.finfo(dtype)
    sizes = torch.logspace(math.log2(finfo.tiny) - 8, math.log2(finfo.max) - 3, 40, base=2)
    x = (torch.randn(40, 70).clamp(-3, 3) * sizes[:, None]).to(dtype)
    x[20, :4], x[21, :4] = torch.tensor([[9, -9, 1, 9], [-9, 9, 0, 1]]) * sizes[21]
    x[22], x[23, 5], x[24, 40], x[25, 0] = 0, torch.nan, torch.inf, finfo.min
    for mask in (None, torch.rand(40, 70) < 0.7):
        with tsx.use_backend("reference"):
            expected = full_range_fake_quantize(x, torch.tensor(bits), group_size, None, mask)
        width, kept = torch.tensor(bits, device=device), mask if mask is None else mask.to(device)
        actual = full_range_fake_quantize(x.to(device), width, group_size, None, kept)
        assert_identical(actual, expected)


def test_a_full_range_group_wider_than_a_tile(device):
    x, bits = torch.randn(2, 17_001), torch.tensor(4)
    x[:, 9000], x[:, 17_000] = torch.tensor([9.0, -9]), torch.tensor([-9.0, 9])
    actual = full_range_fake_quantize(x.to(device), bits, None, None, None)
    assert_identical(actual, full_range_quantize(x, 4, None, None, None).decode())
