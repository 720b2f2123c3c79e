import math

import pytest
import torch

import torchsparse_ext as tsx
from tests.numerics import DTYPES, assert_identical
from torchsparse_ext import ops
from torchsparse_ext.ops._fake_quantize import quantize, scheduled_fake_quantize

GRIDS = [(1, True), (2, True), (3, True), (4, True), (8, True), (2, False), (4, False), (8, False)]


def reference(x, *args, mask=None, **options):
    with tsx.use_backend("reference"):
        return ops.fake_quantize(
            x.cpu(), *args, mask=mask if mask is None else mask.cpu(), **options
        )


def by_definition(group, bits, symmetric):
    """One group of kept weights, in Python floats."""

    def round_up(scale):
        fraction, exponent = math.frexp(scale)
        return math.ldexp(math.ceil(fraction * 256), exponent - 8)

    if not symmetric:
        low, high, top = min(0, *group), max(0, *group), 2**bits - 1
        scale = round_up((high - low) / top)
        zero = round(-low / scale)
        return [(min(max(round(w / scale) + zero, 0), top) - zero) * scale for w in group]
    if bits > 2:
        scale = round_up(max(map(abs, group)) / (2 ** (bits - 1) - 1))
        return [round(w / scale) * scale for w in group]
    cutoff = 0.7 * sum(map(abs, group)) / len(group) if bits == 2 else 0
    large = [abs(w) for w in group if abs(w) > cutoff]
    return [math.copysign(round_up(sum(large) / len(large)), w) * (abs(w) > cutoff) for w in group]


@pytest.mark.parametrize(("bits", "symmetric"), GRIDS)
def test_the_reference_follows_the_definition(bits, symmetric):
    x, mask = torch.randn(4, 50), torch.rand(4, 50) < 0.7
    actual = reference(x, bits, 32, symmetric=symmetric, mask=mask)
    assert not actual[~mask].any()
    for row in range(4):
        for group in (slice(0, 32), slice(32, 50)):
            kept = mask[row, group]
            expected = by_definition(x[row, group][kept].tolist(), bits, symmetric)
            assert actual[row, group][kept].tolist() == expected


@pytest.mark.parametrize(("bits", "symmetric"), GRIDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_backend_equals_the_reference(device, dtype, bits, symmetric):
    for shape, group_size in [((9, 576), 128), ((2, 3, 50), 32), ((5, 37), None), ((33,), 3)]:
        x = torch.randn(shape).to(device, dtype)
        for mask in (None, torch.rand(shape, device=device) < 0.3):
            options = {"symmetric": symmetric, "mask": mask}
            actual = ops.fake_quantize(x, bits, group_size, **options)
            assert_identical(actual, reference(x, bits, group_size, **options))


def edge_groups(dtype):
    finfo, noise = torch.finfo(dtype), torch.rand(20) * 2 - 1
    signs, ones = noise.sign(), torch.ones(20)
    tiniest = finfo.smallest_normal * finfo.eps
    rows = [0 * ones, -0.0 * ones, 3 * ones, -3 * ones, tiniest * signs, 1e-7 * noise]
    rows += [finfo.smallest_normal * noise, finfo.max * noise, finfo.max * signs, finfo.max * ones]
    return torch.stack(rows).to(dtype)


@pytest.mark.parametrize(("bits", "symmetric"), GRIDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_constant_tiny_and_huge_groups_stay_finite(device, dtype, bits, symmetric):
    x = edge_groups(dtype).to(device).requires_grad_()
    actual = ops.fake_quantize(x, bits, None, symmetric=symmetric)
    actual.backward(torch.ones_like(actual))
    assert actual.isfinite().all() and (x.grad == 1).all() and not actual[:2].any()
    assert_identical(actual, reference(x, bits, None, symmetric=symmetric))
    assert_identical(quantize(x, bits, None, symmetric, None).decode(), actual)


def test_halves_round_to_even(device):
    x = torch.tensor([7, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5], device=device)
    assert ops.fake_quantize(x, 4, None).tolist() == [7, 0, 2, 2, 0, -2, -2]


@pytest.mark.parametrize(("bits", "symmetric"), GRIDS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_weight_spoils_its_group_unless_it_is_masked(device, bad, bits, symmetric):
    x, mask = torch.randn(2, 8, device=device), torch.ones(2, 8, dtype=torch.bool, device=device)
    x[:, 1], mask[0, 2], mask[1, 1] = bad, False, False
    actual = ops.fake_quantize(x, bits, 4, symmetric=symmetric, mask=mask)
    assert actual.isnan().nonzero().tolist() == [[0, 0], [0, 1], [0, 3]]
    assert not actual[~mask].any()


def test_strided_empty_and_scalar_inputs(device):
    x, mask = torch.randn(40, 30, device=device), torch.rand(40, 30, device=device) < 0.5
    for pick in (lambda t: t.T, lambda t: t[1::3, 1::2], lambda t: t[:0], lambda t: t[0, 0]):
        actual = ops.fake_quantize(pick(x), 4, 8, mask=pick(mask))
        assert_identical(actual, reference(pick(x).clone(), 4, 8, mask=pick(mask).clone()))


def test_threads_may_split_a_row(device, set_threads):
    set_threads(3)
    x = torch.randn(7, 10_001, device=device)
    assert_identical(ops.fake_quantize(x, 4, 128), reference(x, 4, 128))


def test_the_gradient_passes_straight_through_the_kept_weights(device):
    x = torch.randn(6, 20, device=device, requires_grad=True)
    mask, grad = torch.rand(6, 20, device=device) < 0.5, torch.randn(6, 20, device=device)
    ops.fake_quantize(x, 3, 8, mask=mask).backward(grad)
    assert_identical(x.grad, grad * mask)


@pytest.mark.parametrize(("bits", "symmetric"), GRIDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_codes_decode_to_the_fake_quantized_weight(device, dtype, bits, symmetric):
    x, mask = torch.randn(7, 50).to(device, dtype), torch.rand(7, 50, device=device) < 0.5
    expected = ops.fake_quantize(x, bits, 32, symmetric=symmetric, mask=mask)
    assert_identical(quantize(x, bits, 32, symmetric, mask).decode(), expected)


@pytest.mark.parametrize("bits", [0, 1, 2, 5])
def test_a_scheduled_width_is_read_from_its_tensor(device, bits):
    x, mask = torch.randn(7, 50, device=device), torch.rand(7, 50, device=device) < 0.5
    actual = scheduled_fake_quantize(x, torch.tensor(bits, device=device), 32, True, mask)
    assert_identical(actual, reference(x, bits, 32, mask=mask) if bits else x * mask)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bits": 0}, ValueError, "from 1 to 8"),
        ({"bits": 9}, ValueError, "from 1 to 8"),
        ({"bits": 1, "symmetric": False}, ValueError, "asymmetric grid needs 2 bits"),
        ({"group_size": 0}, ValueError, "group_size must be a positive"),
        ({"x": torch.ones(2, 8, dtype=torch.int32)}, TypeError, "found int32"),
        ({"mask": torch.ones(2, 8)}, TypeError, "mask must be bool"),
        ({"mask": torch.ones(8, dtype=torch.bool)}, ValueError, r"shape \[2, 8\], found \[8\]"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        ops.fake_quantize(**{"x": torch.ones(2, 8), "bits": 4, "group_size": 4} | options)
