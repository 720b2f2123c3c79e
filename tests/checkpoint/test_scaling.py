"""Saving and loading do the same work for each block, however many blocks there are."""

import cProfile
import pstats
from unittest import mock

import pytest
from torch import nn

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers
from tests import models
from torchsparse_ext.checkpoint import contents


def llama(blocks):
    return models.llama(num_hidden_layers=blocks, hidden_size=8, intermediate_size=8)


def flat(blocks):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(4 * blocks)))


def compressed(model, form):
    compressor = tsx.compress(model, [tsx.Prune(nn.Linear, 0.5), tsx.Quantize(nn.Linear, 4)])
    return compressor.pack() if form == "packed" else model


def count_calls(function, *args):
    profile = cProfile.Profile()
    profile.runcall(function, *args)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("form", ["training", "packed"])
@pytest.mark.parametrize("build", [flat, llama])
def test_calls_grow_linearly_with_the_blocks(tmp_path, build, form):
    def calls(blocks):
        model, path = compressed(build(blocks), form), tmp_path / str(blocks)
        found = {"save": count_calls(tsx.save, model, path)}
        found["load"] = count_calls(tsx.load, build(blocks), path)
        if build is llama:
            folder = path.with_suffix(".folder")
            found["save_pretrained"] = count_calls(model.save_pretrained, folder)
            found["from_pretrained"] = count_calls(type(model).from_pretrained, folder)
        return found

    calls(1)  # imports and caches
    few, some, many = map(calls, (2, 8, 20))
    for name in few:
        early, late = (some[name] - few[name]) / 6, (many[name] - some[name]) / 12
        assert late < 1.05 * early, name


@pytest.mark.parametrize("shard", ["1GB", "2KB"])
def test_each_file_is_opened_once_for_its_header_and_once_for_its_tensors(tmp_path, shard):
    (model := compressed(llama(4), "packed")).save_pretrained(tmp_path, max_shard_size=shard)
    files = len(list(tmp_path.glob("*.safetensors")))
    for load in (type(model).from_pretrained, lambda path: tsx.load(llama(4), path)):
        with mock.patch.object(contents, "safe_open", wraps=contents.safe_open) as opened:
            load(tmp_path)
        assert files < opened.call_count <= 2 * files
