import copy
import itertools

import pytest
import torch

import torchsparse_ext as tsx
from tests import models
from torchsparse_ext.recommendation import distilling, training


def test_only_pruned_weights_train_and_they_are_rounded_afterwards(monkeypatch):
    def three_steps(*_):
        bits.append((student[0].current_bits, student[2].current_bits))
        return range(3)

    teacher, batch, bits = models.mlp(), {"input": torch.randn(256, 48)}, []
    rules = [tsx.Prune("0", 0.5), tsx.Quantize("0", 8), tsx.Quantize("2", 8)]
    student, untrained = copy.deepcopy(teacher), training.build(copy.deepcopy(teacher), rules, [])
    monkeypatch.setattr(distilling, "timed", three_steps)
    lessons = distilling.Lessons(teacher, lambda: itertools.repeat(batch), 0.05)
    training.build(student, rules, [], lessons=lessons)
    assert bits == [(None, 8)] and tsx.report(student)["0"].bits == 8
    assert [torch.equal(student[i].weight, untrained[i].weight) for i in (0, 2)] == [False, True]


def test_the_huge_weights_that_refit_may_give_do_not_raise_the_learning_rate():
    layer = tsx.SparseLinear(8, 8)
    before = torch.full((8, 8), 0.05)
    for change, expected in ((0.01, 0.01), (3.0, 0.05)):
        layer.weight.data = before + change
        assert training._size_of_change({layer: before}) == pytest.approx(expected)
