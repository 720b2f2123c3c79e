"""Every op is captured in a CUDA graph, which forbids waiting, reading back and other streams."""

import pytest
import torch

import torchsparse_ext as tsx
from tests.gpu.machine import HAS_GPU, TRITON_DEVICE, needs_triton
from tests.gpu.masks import in_blocks
from tests.numerics import assert_identical, assert_product_close
from tests.ops.test_fake_quantize import reference
from tests.ops.test_topk_mask import by_sorting
from torchsparse_ext import ops
from torchsparse_ext.ops._fake_quantize import scheduled_fake_quantize

pytestmark = [pytest.mark.gpu, needs_triton]


def captured(call):
    """A function that replays `call`. The mock only checks the capture, and the CPU the test."""
    if not torch.cuda.is_available():
        return call
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        result = call()

    def replay():
        graph.replay()
        return result

    return replay if HAS_GPU else call


def random(*shape):
    return torch.randn(shape).to(TRITON_DEVICE, torch.float16)


@pytest.mark.parametrize("shape", [(64, 4), (64, 50), (8, 4000), (1, 300_000)], ids=str)
def test_top_k_follows_new_scores(shape):
    scores, k = random(*shape), shape[1] // 2
    replay = captured(lambda: ops.topk_mask(scores, k, dim=1))
    for _ in range(2):
        scores.normal_()
        assert torch.equal(replay().cpu(), by_sorting(scores, k, 1))


def test_fake_quantization_follows_a_scheduled_width(device):
    x, bits = random(16, 256), torch.tensor(8, device=device)
    replay = captured(lambda: scheduled_fake_quantize(x, bits, 128, True, None))
    for width in (8, 4, 1):
        bits.fill_(width)
        assert_identical(replay(), reference(x, width, 128))


def test_a_training_step_follows_a_mask_that_revives_tiles(device):
    mask, grad = in_blocks([[1, 0], [0, 0]], device), random(8, 256)
    x, weight = random(8, 256).requires_grad_(), random(256, 256).requires_grad_()

    def step():
        y = ops.masked_matmul(x, weight, mask)
        return y.detach(), *torch.autograd.grad(y, (x, weight), grad)

    replay = captured(step)
    mask.copy_(in_blocks([[0, 1], [1, 1]]))
    y, x_grad, weight_grad = replay()
    assert_product_close(y, x, (weight * mask).T)
    assert_product_close(x_grad, grad, weight * mask)
    assert_product_close(weight_grad, grad.T, x, mask=mask)


@pytest.mark.parametrize("tokens", [1, 200])
@torch.no_grad()
def test_a_packed_layer_follows_new_inputs(tokens):
    layer = tsx.SparseLinear(512, 64, device=TRITON_DEVICE, dtype=torch.float16, bits=4)
    packed, x = tsx.PackedLinear.from_dense(layer), random(tokens, 512)
    replay = captured(lambda: packed(x))
    x.normal_()
    assert_product_close(replay(), x, layer.effective_weight().T, layer.bias)
