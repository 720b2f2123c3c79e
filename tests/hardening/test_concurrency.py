"""One packed model, used from several threads or forked processes at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchsparse_ext as tsx
from tests import models
from tests.hardening.children import on_linux
from tests.numerics import assert_outputs_close
from torchsparse_ext.checkpoint import read_contents

WIDTH = 256
TOKENS = (1, 3, 16, 70, 1, 130, 2, 48)


@pytest.fixture
def model():
    """A layer for each kernel, each large enough to be shared out among threads."""
    model = nn.Sequential(nn.Embedding(300, WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(6)))
    rules = [tsx.Prune("0|1|2", 0.9), tsx.Prune("3", 0.9, pattern="4x1"), tsx.Prune("6", 0.1)]
    rules += [tsx.Quantize("0|2|4|5", 4), tsx.QuantizeActivations("5")]
    tsx.compress(model, rules).pack().requires_grad_(False)
    layouts = [layer.kernel.split()[1] for layer in tsx.report(model).layers]
    assert layouts == ["slices", "slices", "slices", "blocks", "panels", "panels", "plain"]
    return model


def outputs(model, ids):
    """Run each layer alone, since a quantized input would magnify the previous layer's error."""
    x = model[0](ids)
    return torch.stack([x, *(layer(x) for layer in model[1:])])


@pytest.mark.parametrize("inner_threads", [1, 2])
def test_threads_get_what_each_would_alone(model, set_threads, inner_threads):
    set_threads(inner_threads)
    inputs, start = [torch.randint(300, (n,)) for n in TOKENS], threading.Barrier(4)

    def work(first):
        start.wait()
        order = [(first + i) % len(inputs) for i in range(2 * len(inputs))]
        found = [(i, outputs(model, inputs[i])) for i in order]
        return found, model.state_dict()

    with ThreadPoolExecutor(start.parties) as pool:  # before any call has filled a cache
        results = list(pool.map(work, range(start.parties)))
    expected = [outputs(model, ids) for ids in inputs]
    for found, state in results:
        for index, y in found:
            assert torch.equal(y[:-1], expected[index][:-1])
            assert_outputs_close(y[-1], expected[index][-1])  # BLAS
        torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)


def save(model, path):
    tsx.save(model, path)
    return path.read_bytes()


def save_pretrained(model, path):
    import torchsparse_ext.integrations.transformers  # noqa: F401

    model.save_pretrained(path)
    return read_contents(path).manifest, (path / "config.json").read_text()


@pytest.mark.parametrize("saver", [save, save_pretrained])
def test_a_tied_model_is_saved_from_several_threads_while_it_runs(tmp_path, saver):
    model = models.one_shot(models.gpt2()).pack()
    expected, interval = models.logits(model), sys.getswitchinterval()
    alone = saver(model, tmp_path / "alone")

    def work(number):
        return saver(model, tmp_path / str(number)), models.logits(model)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(work, range(24)))
    finally:
        sys.setswitchinterval(interval)
    for saved, logits in results:
        assert saved == alone
        assert_outputs_close(logits, expected)


@on_linux
def test_forked_loader_workers_run_it_after_the_parent_has_used_its_threads(model, set_threads):
    set_threads(2)
    inputs = [torch.randint(300, (n,)) for n in TOKENS]
    expected = [outputs(model, ids) for ids in inputs]
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 600}
    loader = DataLoader(inputs, None, collate_fn=lambda ids: outputs(model, ids), **options)
    for found, y in zip(loader, expected, strict=True):
        assert_outputs_close(found, y)
