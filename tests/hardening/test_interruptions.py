"""A save that is killed, or finds the disk full, leaves the earlier one whole."""

import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.hardening.children import exit_code_of, on_linux

pytestmark = on_linux
at_any_byte = pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.9999])


def packed(model):
    return tsx.compress(model.eval(), [tsx.Quantize(nn.Linear, 4)]).pack()


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def path(tmp_path):
    tsx.save(packed(models.mlp(256)), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@at_any_byte
def test_a_full_disk(path, share):
    before, model = files(path.parent), packed(models.mlp(256))

    def save():
        with pytest.raises(OSError, match=r"model\.safetensors: could not be written.*too large"):
            tsx.save(model, path)

    assert exit_code_of(save, FSIZE=int(share * path.stat().st_size)) == 0
    assert files(path.parent) == before and list(path.parent.iterdir()) == [path]


@at_any_byte
def test_a_kill_while_writing(path, share):
    before, model = files(path.parent), packed(models.mlp(256))

    def save():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the kernel kills it at that byte
        tsx.save(model, path)

    assert exit_code_of(save, FSIZE=int(share * path.stat().st_size)) == -signal.SIGXFSZ
    assert files(path.parent) == before
    tsx.save(model, path)
    assert torch.equal(tsx.load(models.mlp(256), path)[0].weight, model[0].weight)


def test_a_kill_before_the_new_file_is_on_the_disk(path):
    before, model = files(path.parent), packed(models.mlp(256))
    save = mock.patch.object(os, "fsync", die)(lambda: tsx.save(model, path))
    assert exit_code_of(save) == -signal.SIGKILL and files(path.parent) == before


@pytest.fixture
def pretrained(tmp_path):
    """Return a sharded folder, a later model, and a function that saves that model over it."""
    import torchsparse_ext.integrations.transformers  # noqa: F401

    earlier, later = (packed(models.llama(num_hidden_layers=1)) for _ in range(2))
    earlier.save_pretrained(tmp_path, max_shard_size="8KB")
    return tmp_path, later, lambda: later.save_pretrained(tmp_path, max_shard_size="8KB")


def test_a_full_disk_leaves_a_folder_whole(pretrained):
    folder, _, save = pretrained
    before = files(folder)

    def fail():
        with pytest.raises(OSError, match=r"could not be written.*too large"):
            save()

    assert exit_code_of(fail, FSIZE=4000) == 0
    assert files(folder) == before and len(list(folder.iterdir())) == len(before)


def test_a_kill_among_a_folders_shards_never_gives_a_blend_of_two_models(pretrained):
    folder, later, save = pretrained
    replace = Path.replace

    def die_at_the_second_shard(source, target):
        return die() if "model-00002" in target.name else replace(source, target)

    cut_short = mock.patch.object(Path, "replace", die_at_the_second_shard)(save)
    assert exit_code_of(cut_short) == -signal.SIGKILL
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        tsx.load(models.llama(num_hidden_layers=1), folder)
    save()
    loaded = tsx.load(models.llama(num_hidden_layers=1).eval(), folder)
    assert torch.equal(models.logits(loaded), models.logits(later))
