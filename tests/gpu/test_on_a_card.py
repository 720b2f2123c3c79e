"""What only a real GPU can show."""

import pytest
import torch

import torchsparse_ext as tsx
from tests.gpu.machine import needs_gpu
from tests.numerics import DTYPES, assert_identical, assert_product_close
from tests.ops.test_fake_quantize import reference
from tests.ops.test_topk_mask import DISTRIBUTIONS, by_sorting
from torchsparse_ext import backends, ops
from torchsparse_ext.backends.native import semi_structured

pytestmark = [pytest.mark.gpu, needs_gpu]


def test_no_op_is_left_to_the_fallback():
    card = torch.device("cuda", 0)
    assert backends.backend_for("topk_mask", card) == "native"
    for op in ("fake_quantize", "masked_matmul", "masked_outer", "panels.linear", "panels.lookup"):
        assert backends.backend_for(op, card) == "triton"


@pytest.mark.sanitized
@pytest.mark.parametrize("shape", [(600, 4), (70, 50), (2, 4101), (2, 41_003)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_each_top_k_kernel(dtype, shape):
    scores = DISTRIBUTIONS["few values"](shape[0] * shape[1]).view(shape).to(dtype)
    with tsx.use_backend("native"):
        mask = ops.topk_mask(scores.cuda(), shape[1] // 2, dim=1)
    assert torch.equal(mask.cpu(), by_sorting(scores, shape[1] // 2, 1))


def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GB of free GPU memory")
    x = torch.zeros(2**19 + 1, 4096, dtype=torch.bfloat16, device="cuda")
    x[-1].uniform_(1, 2)
    mask = ops.topk_mask(x, 4096 + 5)
    assert mask[-1].all() and mask[0, :5].all() and not mask.view(-1)[5:-4096].any()
    assert_identical(ops.fake_quantize(x, 4, 128, mask=mask)[-1], reference(x[-1], 4, 128))
    for tokens in (1, 256):
        inputs = torch.randn(tokens, 4096, dtype=x.dtype, device="cuda")
        assert_product_close(ops.masked_matmul(inputs, x, mask)[:, -2:], inputs, x[-2:].T)


@pytest.mark.parametrize("tokens", [1, 64, 1000])
@pytest.mark.parametrize("pattern", ["unstructured", "128x128", "64x64"])
@torch.no_grad()
def test_a_layer_of_real_size_on_the_automatic_route(pattern, tokens):
    options = {"device": "cuda", "dtype": torch.bfloat16}
    layer = tsx.SparseLinear(4096, 2048, sparsity=0.75, pattern=pattern, **options)
    x = torch.randn(tokens, 4096, **options)
    y = layer(x)
    assert_product_close(y[::37], x[::37], layer.effective_weight().T, layer.bias)
    assert all(torch.equal(layer(x), y) for _ in range(20))  # a race would move some bit


@torch.inference_mode()
def test_cusparselt_takes_a_packed_two_of_four_weight(monkeypatch):
    if not torch.backends.cusparselt.is_available():
        pytest.skip("this torch has no cuSPARSELt")
    monkeypatch.setattr(semi_structured, "TRIED_FROM", 0)
    monkeypatch.setattr(semi_structured, "REQUIRED_SPEED_UP", 0)
    layer = tsx.SparseLinear(512, 256, device="cuda", dtype=torch.float16, pattern="2:4")
    packed, x = tsx.PackedLinear.from_dense(layer), torch.randn(101, 512).to("cuda", torch.float16)
    assert_product_close(packed(x), x, layer.effective_weight().T, layer.bias)
    assert semi_structured._TRIALS.get(packed.packed_weight.data).compressed is not None


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_card_that_is_not_the_current_one():
    x = torch.randn(64, 256, device="cuda:1")
    mask = ops.topk_mask(x, 999)
    assert torch.equal(mask.cpu(), by_sorting(x, 999))
    assert_product_close(ops.masked_matmul(x[:4], x, mask), x[:4], (x * mask).T)
    assert torch.cuda.current_device() == 0
