"""DeepSpeed's example configs, each on a small real model of the architecture that it is for."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.compat.helpers import train
from tests.numerics import assert_outputs_close
from torchsparse_ext.compat import deepspeed as ds

FOLDER = Path(__file__).parents[3] / "shared" / "reference" / "deepspeed_configs"
FILES = sorted(FOLDER.glob("**/*.json"))
if not FILES:
    pytest.skip(f"needs DeepSpeed's example configs in {FOLDER}", allow_module_level=True)

# For the two templates, with every technique but layer reduction switched on.
BLANKS = {"LAYER_REDUCTION_ENABLE": False, r"\w+_ENABLE|QuantW_FORWARD": True, "Q_GROUP": 2}
BLANKS |= {r"[WA]_BIT\d|BATCH_SIZE_PER_GPU": 8, r"\w_DENSE_RATIO": 0.5, r"\w+_PATTERN": "4x1"}
BLANKS |= {r"\w+_OFFSET(_STRIDE)?": 1000, r"\w+_END": 2000, r"\w+_MODULES": ["classifier"]}


def bert(depth):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 24, "intermediate_size": 48, "num_attention_heads": 12}
    config = BertConfig(vocab_size=64, num_hidden_layers=depth, max_position_embeddings=16, **sizes)
    return BertForSequenceClassification(config)


def gpt2(depth):
    from transformers.pytorch_utils import Conv1D

    return ds.convert_conv1d_to_linear(models.gpt2(), Conv1D)


class BasicBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.conv2, self.bn2 = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        out += x
        return F.relu(out)


def cifar(depth):
    model = nn.Sequential()
    model.conv1 = nn.Conv2d(3, 8, 3)
    model.layer1, model.layer2 = (nn.Sequential(BasicBlock(), BasicBlock()) for _ in range(2))
    model.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))
    return models.with_trained_norms(model)


def read(file):
    text = file.read_text()
    if "TEMPLATE" in file.name:
        with pytest.raises(ValueError, match="fill it in if the file is a template"):
            ds.get_compression_config(file)
        for blank, value in BLANKS.items():
            text = re.sub(rf"\b({blank})\b", json.dumps(value), text)
        return json.loads(text)
    return file


@pytest.mark.filterwarnings("error::UserWarning", "ignore:.*packed as floats")
@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(FOLDER)))
def test_a_config_trains_cleans_packs_and_becomes_a_recipe(file, tmp_path):
    given, family = read(file), file.relative_to(FOLDER).parts[0]
    parsed = ds.get_compression_config(given)
    reduces = parsed.pop("layer_reduction")["enabled"]
    on = {
        name: t["shared_parameters"]
        for name, t in parsed.items()
        if t["shared_parameters"]["enabled"]
    }
    build, depth = globals()[family], 6 if reduces else 2
    model, teacher = build(depth), build(12) if reduces else None
    x = torch.randn(2, 3, 6, 6) if family == "cifar" else models.tokens()

    ds.init_compression(model, given, teacher)
    scheduler = ds.compression_scheduler(model, ds.get_compression_config(given))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler.step(step_zero_check=True)
    at_first = models.logits(model.eval(), x)
    model.train()
    train(model, optimizer, scheduler, [x])
    last = max([s.get("schedule_offset_end", s["schedule_offset"]) for s in on.values()], default=0)
    scheduler.training_steps = last
    if hasattr(model, "pruners"):
        model.snip_momentum_steps[0] = last
    assert torch.tensor(train(model, optimizer, scheduler, [x] * 2)).isfinite().all()

    expected, size = (
        models.logits(model.eval(), x),
        len(torch.nn.utils.parameters_to_vector(build(depth).parameters())),
    )
    assert_outputs_close(models.logits(ds.redundancy_clean(model, given), x), expected)
    values = torch.nn.utils.parameters_to_vector(model.parameters())
    assert (len(values) < size) == bool(
        on.keys() & {"row_pruning", "head_pruning", "channel_pruning"}
    )
    if "sparse_pruning" in on:
        assert (model.bert.encoder.layer[0].attention.self.query.weight == 0).float().mean() > 0.4
    if "weight_quantization" in on:
        layer = (
            model.bert.encoder.layer[0].output.dense
            if family == "bert"
            else model.transformer.h[0].mlp.c_fc
        )
        assert len(layer.weight.abs().unique()) < 0.95 * layer.weight.numel()
    if on:
        loaded = models.reloaded(tsx.pack(model), lambda: build(depth), tmp_path)
        assert_outputs_close(models.logits(loaded, x), expected)
    if on or reduces:
        native = teacher or build(depth)
        tsx.compress(native, ds.to_recipe(given))
        assert models.logits(native, x).isfinite().all()
        assert bool(models.training_layers(native)) == bool(on)
    if reduces:
        assert_outputs_close(models.logits(native.eval(), x), at_first)
