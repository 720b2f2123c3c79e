"""Small problems whose inputs are correlated and unevenly scaled, as real ones are."""

import copy

import torch
from torch import nn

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


def assert_same_weights(one, other, atol=0.0):
    torch.testing.assert_close(dict(one.state_dict()), dict(other.state_dict()), rtol=0, atol=atol)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(48, 64), nn.Linear(64, 48)

    def forward(self, x):
        return x + self.down(self.up(x).relu_())


class Stack(nn.Module):
    """`wiring` is how the blocks are connected."""

    def __init__(self, wiring="chain", depth=3):
        super().__init__()
        self.wiring, self.stem, self.head = wiring, nn.Linear(48, 48), nn.Linear(48, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        x, outputs = self.stem(x), []
        for block in [*self.blocks] * (2 if self.wiring == "twice" else 1):
            x = block(x).mul_(0.9) if self.wiring == "in place" else block(x)
            outputs.append(x)
        return self.head(sum(outputs) if self.wiring == "skips" else x)
