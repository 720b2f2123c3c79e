"""The main job with the GPU's kernels: train, pack, move, save and load."""

import copy

import pytest
import torch
import torch.nn.functional as F

import torchsparse_ext as tsx
from tests.gpu.machine import needs_cuda, needs_gpu, needs_triton
from tests.gpu.rules import TRAINED
from tests.models import mlp
from tests.numerics import assert_identical

pytestmark = [pytest.mark.gpu, needs_triton]

STEPS = 12


def train(model, device):
    """The first layer runs through fake quantization, and the second through masked products."""
    rules = [
        tsx.Prune(torch.nn.Linear, 0.75, schedule=tsx.Schedule(end=0.4, every=2)),
        tsx.Quantize("0", 4, group_size=16, schedule=tsx.Schedule(0.5, 0.7)),
    ]
    compressor = tsx.compress(model.to(device), rules, total_steps=STEPS)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    compressor.attach(optimizer)
    x = torch.randn(16, 48, generator=torch.Generator().manual_seed(0)).to(device)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), x[:, :8].argmax(1))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return compressor, x, losses


def test_a_run_follows_the_reference_and_what_it_trained_opens_on_a_cpu(device, tmp_path):
    model = mlp()
    with tsx.use_backend("reference"):
        *_, expected = train(copy.deepcopy(model), "cpu")
    compressor, x, losses = train(model, device)
    assert losses == pytest.approx(expected, rel=0.02) and losses[-1] < losses[0] / 2
    assert int(model[0].mask.sum()) == model[0].mask.numel() // 4

    weight, y = model[0].effective_weight().detach(), model(x).detach()
    compressor.pack()
    assert_identical(model[0].weight, weight)
    torch.testing.assert_close(model(x), y, rtol=1e-4, atol=1e-4)
    tsx.save(model, tmp_path / "model.safetensors")
    with tsx.use_backend("reference"):
        assert_identical(tsx.load(mlp(), tmp_path / "model.safetensors")[0].weight, weight)


@pytest.mark.parametrize("name", TRAINED)
def test_each_kind_of_rule_trains_and_packs_on_the_device(device, name):
    model, x = mlp().to(device), torch.randn(16, 48).to(device)
    compressor = tsx.compress(model, TRAINED[name])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    compressor.attach(optimizer)
    for _ in range(2):
        model(x).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        y = model.eval()(x)
        torch.testing.assert_close(compressor.pack()(x), y, rtol=1e-4, atol=1e-4)


@needs_cuda
@pytest.mark.parametrize(
    ("bits", "kernel"), [(2, "triton panels"), (4, "triton panels"), (None, "native plain")]
)
def test_a_packed_model_moves_to_the_gpu_and_back(bits, kernel):
    layer = tsx.PackedLinear.from_dense(tsx.SparseLinear(224, 70, sparsity=0.5, bits=bits))
    x, on_the_cpu = torch.randn(5, 224), tsx.report(layer)[""].kernel
    weight, y = layer.weight, layer(x)

    layer.to("cuda")
    assert tsx.report(layer)[""].kernel == kernel
    assert_identical(layer.weight, weight)
    torch.testing.assert_close(layer(x.cuda()).cpu(), y, rtol=1e-4, atol=1e-5)
    layer.to("cpu")
    assert tsx.report(layer)[""].kernel == on_the_cpu
    assert torch.equal(layer(x), y)


@needs_gpu
def test_a_compiled_layer_follows_its_mask():
    layer = tsx.SparseLinear(256, 192, device="cuda", sparsity=0.3)
    compiled, x = torch.compile(layer, fullgraph=True), torch.randn(8, 256, device="cuda")
    for sparsity in (0.3, 0.9):
        expected = F.linear(x, layer.prune_(sparsity).effective_weight(), layer.bias)
        torch.testing.assert_close(compiled(x), expected, rtol=1e-4, atol=1e-5)
