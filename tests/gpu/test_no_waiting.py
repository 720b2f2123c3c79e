"""The host never waits for the GPU in a forward pass, a backward pass or an ordinary step."""

import copy
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.gpu.machine import IS_MOCK, needs_cuda, needs_triton, needs_two_gpus
from tests.gpu.rules import TRAINED, quantize
from tests.gpu.test_graphs import captured
from tests.numerics import assert_identical, assert_outputs_close
from torchsparse_ext.backends.scalars import read_scalar, write_scalar_
from torchsparse_ext.compat import deepspeed, modelscope
from torchsparse_ext.distributed import Sharding
from torchsparse_ext.distributed.collectives import broadcast_

pytest.importorskip("triton")
from torchsparse_ext.backends.triton import live_share, routes

pytestmark = [pytest.mark.gpu, needs_cuda, needs_triton]


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def seldom_due(rule):
    """Left alone, a criterion that regrows would rank its weights at every step."""
    is_pruning = isinstance(rule, tsx.Prune)
    return replace(rule, schedule=tsx.Schedule(0, 0, every=100)) if is_pruning else rule


def test_a_wait_is_noticed():
    x = torch.ones(3, device="cuda")
    for wait in (x.sum().item, x.cpu, x.nonzero, lambda: x[x > 0], torch.ones(3).cuda):
        with no_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
            wait()


@pytest.mark.filterwarnings("ignore:.*(blended|learned nothing)")
@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "reference") for name in TRAINED]
    + [
        (name, None)
        for name in TRAINED
        if not IS_MOCK or name in ("magnitude", "full range", "pst")
    ],
)
def test_training_and_packed_inference(name, backend):
    model, x = models.mlp(), torch.randn(4, 48).cuda()
    with tsx.use_backend(backend) if backend else nullcontext():
        compressor = tsx.compress(model, list(map(seldom_due, TRAINED[name])))
        compressor.attach(optimizer := torch.optim.AdamW(model.cuda().parameters()))
        with no_waiting():
            model(x).square().mean().backward()
            optimizer.step()
        expected = model.eval()(x)
        packed = compressor.pack()
        with no_waiting():
            packed(x.clone().requires_grad_()).sum().backward()
        with torch.no_grad():
            assert_outputs_close(captured(lambda: packed(x))(), expected)


@pytest.mark.usefixtures("quick_backend")
@pytest.mark.parametrize(
    ("build", "x"), [(models.Encoder, models.tokens()), (models.convnet, torch.ones(2, 4, 6, 6))]
)
def test_each_kind_of_layer(build, x):
    model, x = build().cuda(), x.cuda()
    layers = nn.Linear, nn.Conv2d if x.is_floating_point() else nn.Embedding
    compressor = tsx.compress(model, [tsx.Prune(layers, 0.5), tsx.Quantize(layers, 4)])
    with no_waiting():
        model(x).sum().backward()
    expected, packed = model.eval()(x), compressor.pack()
    with torch.no_grad():
        assert_outputs_close(captured(lambda: packed(x))(), expected)


def test_a_layer_looks_at_its_mask_when_that_changes_and_not_in_a_pass(monkeypatch):
    monkeypatch.setattr(routes, "SKIPPING_FROM", 1)
    layer = tsx.SparseLinear(128, 128, sparsity=0.25, pattern="64x64")
    x, denser = torch.randn(2, 128).cuda().requires_grad_(), copy.deepcopy(layer.state_dict())
    changes = [layer.cuda, lambda: layer.prune_(0.75), lambda: layer.load_state_dict(denser)]
    for change, share in zip(changes, (0.75, 0.25, 0.75), strict=True):
        change()
        with no_waiting():
            layer(x).sum().backward()
            assert live_share.live_share(layer.pruning.mask, (64, 64)) == share


@needs_two_gpus
@pytest.mark.parametrize("rule", [tsx.Prune("0", 0.5), quantize(rounding="stochastic")], ids=str)
def test_replicas(monkeypatch, rule):
    monkeypatch.setattr(routes, "SKIPPING_FROM", 1)
    model, x = models.mlp().cuda(), torch.randn(4, 48).cuda()
    tsx.compress(model, [rule])
    with no_waiting():
        nn.DataParallel(model, [0, 1])(x).sum().backward()


@pytest.mark.usefixtures("quick_backend")
def test_a_distillation_with_padding():
    class Masked(models.Encoder):
        def forward(self, ids, attention_mask):
            return self.head(self.encoder.layers[0](self.embed(ids)))

    student, teacher, ids = Masked(), Masked(), models.tokens()
    distillation = tsx.Distillation(student, teacher)
    expected, ids = distillation(ids, ids != 0), ids.cuda()
    student.cuda(), teacher.cuda()
    with no_waiting():
        (loss := distillation(ids, ids != 0)).backward()
    assert_outputs_close(loss.cpu(), expected)


@pytest.mark.usefixtures("quick_backend")
def test_deepspeeds_techniques():
    def technique(params, **shared):
        groups = {"all": {"params": params, "modules": ["0"]}}
        shared |= {"enabled": True, "schedule_offset": 0}
        return {"shared_parameters": shared, "different_groups": groups}

    bits = {"start_bits": 4, "target_bits": 4}
    config = {
        "sparse_pruning": technique({"dense_ratio": 0.5}, method="topk"),
        "weight_quantization": technique(bits, quantize_weight_in_forward=True),
        "activation_quantization": technique({"bits": 8}, range_calibration="static"),
    }
    model, x = models.mlp().cuda(), torch.randn(4, 48).cuda()
    deepspeed.init_compression(model, {"compression_training": config})
    for name in config:
        setattr(model[0], f"{name}_enabled", True)
    with no_waiting():
        (model(x) + model(x)).sum().backward()
    assert int(model[0].mask.sum()) == 48 * 64 // 2 and model[0].sparse_mask_scores.grad.any()


@pytest.mark.usefixtures("quick_backend")
def test_a_mask_that_is_ranked_in_inference_mode_serves_training():
    model, x = models.mlp().cuda(), torch.randn(4, 48).cuda()
    modelscope.convert_sparse_network(model, "pst", 2, 1.0, 2, 1.0, 1.0)
    for sparsity in (0.5, 0):
        modelscope.update_network_sparsity(model, sparsity)
        with torch.inference_mode():
            expected = model(x)
    assert not any(buffer.is_inference() for buffer in model.buffers())
    (y := model(x)).sum().backward()
    assert_outputs_close(y, expected)


@pytest.mark.usefixtures("quick_backend")
def test_attaching_reads_widths_and_counts_that_were_loaded_through_data():
    model, x = models.mlp().cuda(), torch.randn(4, 48).cuda()
    compressor = tsx.compress(model, [quantize()])
    model[0].quantization.bits.data.fill_(3)
    model.compression_step.data.fill_(7)
    compressor.attach(torch.optim.SGD(model.parameters(), 0.1))
    with no_waiting():
        model(x).sum().backward()
        assert [*map(read_scalar, (model[0].quantization.bits, model.compression_step))] == [3, 7]


def test_a_width_from_the_first_rank_is_remembered(monkeypatch):
    """DDP and FSDP start each rank from that one's buffers."""
    monkeypatch.setattr(torch.distributed, "get_global_rank", lambda group, rank: rank)
    monkeypatch.setattr(torch.distributed, "broadcast", lambda sent, *_: sent.data.fill_(4))
    bits = tsx.SparseLinear(32, 8, device="cuda", bits=8).quantization.bits
    mesh = SimpleNamespace(mesh=SimpleNamespace(device_type="cuda"), all_groups=[None])
    for broadcast in (partial(broadcast_, groups=[None]), partial(Sharding.broadcast_, mesh)):
        write_scalar_(bits, 8)
        broadcast(bits)
        with no_waiting():
            assert read_scalar(bits) == 4


@pytest.mark.usefixtures("quick_backend")
def test_a_noted_width_gives_way_to_what_the_buffer_holds():
    layer, other = (tsx.SparseLinear(32, 8, device="cuda", bits=8) for _ in range(2))
    other.quantization.set_(4)
    layer.load_state_dict(other.state_dict())
    with no_waiting():
        assert read_scalar(layer.quantization.bits) == 4
    layer.quantization.bits.fill_(3)
    assert_identical(layer.effective_weight(), tsx.ops.fake_quantize(other.weight, 3, 128))
    with pytest.raises(RuntimeError, match="synchronizing"):  # a graph would keep the width
        captured(lambda: read_scalar(other.quantization.bits))
