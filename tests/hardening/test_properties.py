"""The ops at drawn sizes, on a drawn instruction set and thread count, against the reference."""

from contextlib import contextmanager
from unittest import mock

import torch
from hypothesis import given, settings

import torchsparse_ext as tsx
from tests.hardening.damage import rngs
from tests.numerics import DTYPES, assert_identical, assert_product_close
from tests.ops.weights import packed_as
from torchsparse_ext import ops
from torchsparse_ext.backends.native import extension
from torchsparse_ext.backends.native.cpu import mask_cache as patterns
from torchsparse_ext.backends.reference.fake_quantize import round_tokens
from torchsparse_ext.formats import BlockSlices, Encoding, GridParams, Panels, Plain, Slices
from torchsparse_ext.formats.bits import ceil_div, pack_bits
from torchsparse_ext.formats.stored import from_stored, to_stored
from torchsparse_ext.ops._packed_linear import try_rounded_linear
from torchsparse_ext.ops._packed_lookup import packed_lookup

ISAS = tsx.backend_info()["backends"]["native"].get("supported_isas") or [None]


def sizes(rng, largest):
    """Draw a size, often beside a power of two, where a vector, tile or panel ends."""
    beside = (1 << rng.randrange(largest.bit_length())) + rng.randrange(-1, 2)
    return max(1, min(beside, largest)) if rng.randrange(2) else rng.randint(1, largest)


@contextmanager
def some_kernels(rng):
    isa, before = rng.choice(ISAS), torch.get_num_threads()
    torch.manual_seed(rng.getrandbits(32))
    torch.set_num_threads(rng.choice([1, 1, 1, 3]))
    try:
        with (
            tsx.use_backend("native" if isa else "reference"),
            mock.patch.object(extension, "chosen_isa", lambda: isa),
        ):
            yield
    finally:
        torch.set_num_threads(before)


def by_reference(op, *args, **options):
    with tsx.use_backend("reference"):
        return op(*args, **options)


def any_floats(rng, *shape):
    """Draw arbitrary bits, a few repeated values, or ordinary values; perhaps strided."""
    dtype, kind = rng.choice(DTYPES), rng.randrange(3)
    if kind == 0:
        x = torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8)
        return x.view(dtype)
    x = (torch.randn(shape[::-1]) * 2).to(dtype).permute(*reversed(range(len(shape))))
    return x.round() if kind == 1 else x.contiguous()


def any_mask(rng, rows, cols):
    return torch.rand(rows, cols) < rng.choice([0, 0.01, 0.1, 0.3, 1]) * 2 * torch.rand(rows, 1)


def any_stored_weight(rng):
    """Draw any weight that passes a file's checks, even one that quantization cannot make."""
    rows, cols, dtype = sizes(rng, 300), sizes(rng, 300), rng.choice(DTYPES)
    bits = rng.choice([None, None, *range(1, 9)])
    symmetric = bits in (None, 1) or rng.random() < 0.5
    e = Encoding(rows, cols, dtype, bits, sizes(rng, cols) if bits else cols, symmetric)

    def numbers(count):
        return torch.randint(256, (ceil_div(count * bits, 8),), dtype=torch.uint8)

    parts, count = {}, rows * cols
    if rng.randrange(3):
        mask = any_mask(rng, rows, cols)
        parts["bitmask"], count = pack_bits(mask.byte(), 1), int(mask.sum())
    if bits is None:
        return from_stored(e, parts | {"values": torch.randn(count).to(dtype)})
    parts |= {"codes": numbers(count), "scales": (torch.randn(rows, e.groups) / 8).bfloat16()}
    return from_stored(e, parts if symmetric else parts | {"zero_points": numbers(rows * e.groups)})


def any_layout(rng, e):
    return rng.choice([Panels if e.bits else Plain, Slices, *[BlockSlices] * (e.rows % 4 == 0) * 4])


@given(rngs)
def test_topk_masks(rng):
    with some_kernels(rng):
        shape = (1, 65536 + sizes(rng, 9000)) if rng.random() < 0.1 else None
        scores = any_floats(rng, *shape or (sizes(rng, 40), sizes(rng, 600)))
        dim, absolute = rng.choice([None, 0, 1]), rng.random() < 0.5
        k = rng.randint(0, scores.numel() if dim is None else scores.shape[dim])
        mask = ops.topk_mask(scores, k, dim=dim, absolute=absolute)
        assert (mask.sum(dim) == k).all()
        assert torch.equal(mask, by_reference(ops.topk_mask, scores, k, dim=dim, absolute=absolute))


@given(rngs)
def test_n_of_m_masks(rng):
    with some_kernels(rng):
        n, m = sorted([sizes(rng, 20), sizes(rng, 40)])
        scores = any_floats(rng, sizes(rng, 9), m * sizes(rng, 40))
        assert torch.equal(ops.nm_mask(scores, n, m), by_reference(ops.nm_mask, scores, n, m))


@given(rngs)
def test_fake_quantization(rng):
    with some_kernels(rng):
        x, bits = any_floats(rng, sizes(rng, 70), sizes(rng, 600)), rng.randint(1, 8)
        grid = bits, rng.choice([None, sizes(rng, 700)])
        options = {"symmetric": bits == 1 or rng.random() < 0.5}
        options["mask"] = rng.choice([None, any_mask(rng, *x.shape)])
        expected = by_reference(ops.fake_quantize, x, *grid, **options)
        assert_identical(ops.fake_quantize(x, *grid, **options), expected)


@given(rngs)
def test_any_stored_weight_packs_and_comes_back(rng):
    with some_kernels(rng):
        matrix = any_stored_weight(rng)
        e, expected = matrix.encoding, matrix.decode()
        weight = packed_as(kind := any_layout(rng, e), matrix, "cpu")
        assert torch.equal(weight.data, kind(e).pack(matrix))
        assert_identical(from_stored(e, to_stored(weight.matrix())).decode(), expected)
        indices = torch.randint(e.rows, (sizes(rng, 300),))
        assert_identical(packed_lookup(indices, weight.data, weight.layout), expected[indices])


@given(rngs)
def test_any_stored_weight_multiplies(rng):
    with some_kernels(rng):
        matrix = any_stored_weight(rng)
        e, dense = matrix.encoding, matrix.decode().T
        weight, bias = packed_as(any_layout(rng, e), matrix, "cpu"), torch.randn(e.rows).to(e.dtype)
        x = torch.randn(rng.choice([1, sizes(rng, 130)]), e.cols).to(e.dtype)
        assert_product_close(ops.packed_linear(x, weight, bias), x, dense, bias)
        rounding = GridParams(rng.choice([2, 4, 8, 8]), rng.random() < 0.5)
        y = try_rounded_linear(x, weight, bias, rounding)
        assert_product_close(y, round_tokens(x, rounding), dense, bias)


@settings(max_examples=settings().max_examples // 2)
@given(rngs)
def test_masked_products_and_their_gradients(rng):
    with some_kernels(rng), mock.patch.object(patterns, "WEIGHTS_FROM", 1):
        rows, cols, dtype = sizes(rng, 300), sizes(rng, 300), rng.choice(DTYPES)
        mask, weight = any_mask(rng, rows, cols), torch.randn(rows, cols).to(dtype)
        if rng.randrange(2):
            mask, weight = mask.T, weight.T
        x = torch.randn(sizes(rng, 130), mask.shape[1]).to(dtype)
        y = ops.masked_matmul(x.requires_grad_(), weight.requires_grad_(), mask)
        y.backward(grad := torch.randn_like(y))
        assert_product_close(y, x, (weight * mask).T)
        assert_product_close(x.grad, grad, weight * mask)
        assert_product_close(weight.grad, grad.T, x, mask=mask)
