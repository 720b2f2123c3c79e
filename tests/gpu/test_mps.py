"""Training, calibration and packed inference on Apple's GPUs, where the reference backend runs."""

import copy

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.gpu.machine import needs_mps
from tests.gpu.mock import devices
from tests.gpu.rules import CALIBRATED, TRAINED
from tests.nn.test_experts import EXPERTS, mixture
from tests.nn.test_subclasses import LAYERS
from tests.numerics import DTYPES, assert_identical, assert_outputs_close
from torchsparse_ext.compat.deepspeed.utils import TopKBinarizer

pytestmark = needs_mps


@pytest.mark.skipif(devices.installed != "mps", reason="a newer MPS may have these")
def test_the_mock_lacks_what_mps_lacks():
    x = torch.ones(3, device="mps")
    with pytest.raises(TypeError, match="float64"):
        x.sum(dtype=torch.float64)
    with pytest.raises(NotImplementedError, match="_assert_async"):
        torch._assert_async(x.all())


@pytest.mark.filterwarnings("ignore:.*blended")
@pytest.mark.parametrize("name", TRAINED | CALIBRATED)
def test_each_kind_of_rule_trains_packs_and_opens_on_a_cpu(name, tmp_path):
    model, x = models.mlp().to("mps"), torch.randn(80, 48)
    compressor = tsx.compress(model, (TRAINED | CALIBRATED)[name])
    if compressor.needs_calibration:
        compressor.calibrate([x])
    compressor.attach(optimizer := torch.optim.SGD(model.parameters(), 0.1))
    model(x.to("mps")).square().mean().backward()
    optimizer.step()
    expected = model.eval()(x.to("mps")).cpu()
    assert_outputs_close(compressor.pack()(x.to("mps")).cpu(), expected)
    assert tsx.report(model).nbytes > 0
    loaded = models.reloaded(model, models.mlp, tmp_path)
    assert_identical(loaded[0].weight, model[0].weight)
    assert_outputs_close(loaded.to("mps")(x.to("mps")).cpu(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("build", "x"), [(models.Encoder, models.tokens()), (models.convnet, torch.ones(2, 4, 6, 6))]
)
def test_each_kind_of_layer(build, x, dtype):
    model, x = build().to("mps", dtype).eval(), x.to("mps", dtype if x.dim() == 4 else None)
    layers = nn.Linear, nn.Conv2d if x.dim() == 4 else nn.Embedding
    compressor = tsx.compress(model, [tsx.Prune(layers, 0.5), tsx.Quantize(layers, 3)])
    (expected := model(x)).sum().backward()
    tolerance = 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(compressor.pack()(x), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["transposing", "scaled", "causal", "experts"])
@torch.no_grad()
def test_the_kinds_that_are_probed_before_they_are_compressed(name):
    model = mixture(experts_implementation="eager") if name == "experts" else LAYERS[name][0]()
    x = models.tokens() if name == "experts" else LAYERS[name][1]()
    rules = [tsx.Quantize(EXPERTS if name == "experts" else "", 4)]
    expected = models.logits(tsx.compress(copy.deepcopy(model), rules).pack(), x)
    packed = tsx.compress(model.to("mps"), rules).pack()
    assert_outputs_close(models.logits(packed, x.to("mps")).cpu(), expected)


@pytest.mark.parametrize("bits", [1, 2])
def test_signs_need_no_float64_even_where_a_sum_overflows(bits):
    x = torch.randint(-99, 99, (2, 64)) * torch.tensor([[1.0], [2.0**120]])
    assert_identical(
        tsx.ops.fake_quantize(x.to("mps"), bits, 32), tsx.ops.fake_quantize(x, bits, 32)
    )


def test_an_index_outside_a_packed_embedding_is_refused():
    layer = tsx.PackedEmbedding.from_dense(tsx.SparseEmbedding(30, 16, bits=4)).to("mps")
    with pytest.raises(IndexError, match="index 30 is outside"):
        layer(torch.tensor([3, 30], device="mps"))


def test_integer_scores_are_ranked():
    scores = torch.tensor([5, 9, 1, 7], device="mps")
    assert TopKBinarizer.apply(scores, 0.5, False).tolist() == [0, 1, 0, 1]


def test_a_distillation():
    student, teacher, x = models.mlp(), models.mlp(), torch.randn(4, 48)
    expected = tsx.Distillation(student, teacher, layers=["0"])(x)
    loss = tsx.Distillation(student.to("mps"), teacher.to("mps"), layers=["0"])(x.to("mps"))
    loss.backward()
    assert_outputs_close(loss.cpu(), expected)
