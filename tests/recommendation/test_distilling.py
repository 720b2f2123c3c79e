import copy
import itertools

import pytest
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import torchsparse_ext as tsx
from tests import models
from torchsparse_ext.calibration.batch import read_batches
from torchsparse_ext.recommendation import distilling, training
from torchsparse_ext.recommendation.directions import sensitive_directions
from torchsparse_ext.recommendation.master_weights import MasterWeights


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return x + self.linear(x)


class ReadsFourFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(4, 3)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return {"logits": self.head(x[..., :4].mean(1))}


def test_only_the_features_that_the_head_reads_cost_much():
    model = ReadsFourFeatures()
    before = models.Snapshot(model)
    found = sensitive_directions(model, [{"x": torch.randn(32, 5, 16)}] * 2)
    before.assert_unchanged()
    costs = found["blocks.1"].square().sum(1)
    assert [*found] == ["blocks.0", "blocks.1"] and costs[:4].mean() > 100 * costs[4:].max() > 0


def skewed_inputs():
    """Return inputs whose means and spreads differ as much as a transformer's."""
    return torch.randn(256, 32) * torch.logspace(-1, 1.5, 32) + torch.linspace(-30, 30, 32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bias", [True, False])
def test_with_no_step_the_masters_give_back_the_same_layer(dtype, bias):
    layer, x = tsx.SparseLinear(32, 8, bias, sparsity=0.5, dtype=dtype), skewed_inputs().to(dtype)
    expected = layer(x)
    MasterWeights(layer, [layer], read_batches(layer, [x], None)).update_model_()
    torch.testing.assert_close(layer(x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_standardized_masters_learn_faster_from_skewed_inputs(is_transposed):
    def loss_after_training(is_standardized):
        student = copy.deepcopy(start)
        layers = [student[0]] * is_standardized
        masters = MasterWeights(student, layers, read_batches(student, [x], None))
        optimizer = torch.optim.Adam(masters.tensors, 3e-3)
        for _ in range(100):
            masters.take_gradients_(loss := (student(x) - wanted).square().mean())
            optimizer.step()
            masters.update_model_()
        return loss.detach()

    start, x = nn.Sequential(Conv1D(8, 32) if is_transposed else nn.Linear(32, 8)), skewed_inputs()
    tsx.compress(start, tsx.Prune("0", 0.5))
    with torch.no_grad():
        wanted = start(x)
        start[0].matrix().add_(0.05 * torch.randn(8, 32) / x.std(0).clamp(min=1))
        start[0].bias += (wanted - start(x)).mean(0)  # as refit leaves it
    assert loss_after_training(True) < loss_after_training(False) / 2


@pytest.mark.parametrize("build", [models.bert, models.gpt2, models.t5])
def test_distilling_brings_a_pruned_model_nearer(monkeypatch, build):
    def loss(model):
        with torch.no_grad():
            return (model(**batch)[0] - teacher(**batch)[0]).square().mean()

    teacher, ids = build().eval(), torch.randint(1, models.VOCAB, (8, 12))
    batch = {"input_ids": ids, "attention_mask": (torch.arange(12) < 10).expand(8, -1).long()}
    batch |= {"decoder_input_ids": ids} if teacher.config.is_encoder_decoder else {}
    monkeypatch.setattr(distilling, "timed", lambda *_: range(0, 60, 2))
    rules, lessons = [tsx.Prune(r"\.\d+\.", 0.7)], (teacher, lambda: itertools.repeat(batch), 1)
    untrained, trained = (
        training.build(copy.deepcopy(teacher), rules, [], lessons=own)
        for own in (None, distilling.Lessons(*lessons))
    )
    assert loss(trained) < 0.9 * loss(untrained)
    assert tsx.report(trained).sparsity == tsx.report(untrained).sparsity


def test_blocks_whose_last_dimension_is_time_have_no_directions():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    convolutions = {"conv_dim": [8] * 3, "conv_stride": [2] * 3, "conv_kernel": [3] * 3}
    config = transformers.Wav2Vec2Config(**sizes, **convolutions, intermediate_size=16)
    model = transformers.Wav2Vec2ForSequenceClassification(config).eval()
    found = sensitive_directions(model, [torch.randn(2, length) for length in (200, 300)])
    assert [*found] == [f"wav2vec2.encoder.layers.{index}" for index in range(2)]


def test_an_embedder_learns_even_if_its_blocks_are_not_called_as_modules(monkeypatch):
    sizes = {"hidden_size": 16, "embedding_size": 16, "intermediate_size": 16}
    config = transformers.SqueezeBertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    teacher = transformers.SqueezeBertModel(config).eval()
    batch, rules = {"input_ids": torch.randint(50, (8, 12))}, [tsx.Prune("encoder", 0.9)]
    monkeypatch.setattr(distilling, "timed", lambda *_: range(0, 60, 3))
    lessons = distilling.Lessons(teacher, lambda: itertools.repeat(batch), 1)
    untrained, trained = (
        training.build(copy.deepcopy(teacher), rules, [], lessons=own) for own in (None, lessons)
    )
    before, after = (tsx.compare(teacher, m, [batch]).fidelity for m in (untrained, trained))
    assert 1 - after < 0.95 * (1 - before)
