"""Small problems whose inputs are correlated and unevenly scaled, as real ones are."""

import copy

import torch

import torchsparse_ext as tsx
from tests import models

CRITERIA = ["wanda", "sparsegpt", "refit"]
BLOCKS = r"\.(layers?|h|block)\.\d+\.(?!.*relative_attention_bias)"


def inputs(count=512, features=48, seed=0):
    mixing = torch.randn(features, features, generator=torch.Generator().manual_seed(99))
    mixing = mixing * torch.logspace(0, -1.5, features)[:, None] * torch.linspace(0.1, 1, features)
    draws = torch.randn(count, features, generator=torch.Generator().manual_seed(seed))
    return draws @ mixing + 0.3


def text(count=2):
    batches = [models.tokens(seed, batch=8) for seed in range(count)]
    return [{"input_ids": ids, "attention_mask": (ids != 0).long()} for ids in batches]


def calibrated(dense, rules, batches, **options):
    model = copy.deepcopy(dense).eval()
    tsx.compress(model, rules).calibrate(batches, **options)
    return model


@torch.no_grad()
def error(model, dense, x):
    ours, theirs = (models.logits(m.eval(), x) for m in (model, dense))
    return float((ours - theirs).square().mean() / theirs.var())
