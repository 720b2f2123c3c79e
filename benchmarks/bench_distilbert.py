"""Times DistilBERT with its blocks 90% sparse, and its blocks and word embeddings in int4."""

import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import torchsparse_ext as tsx

from .harness import ALL_THREADS, FEWEST_CALLS, THREADS, plural, within
from .models import BLOCKS, INT4, PRUNE, distilbert, token_ids, training_step
from .other_libraries import dynamic_int8


def sentences():
    """Return a batch of 32 sentences of 20 tokens, a typical size for SST-2."""
    return {"input_ids": token_ids(32, 20), "labels": torch.randint(2, (32,))}


def finalized(*rules):
    return tsx.compress(distilbert(), list(rules)).finalize()


def resident_mb(file):
    command = [sys.executable, "-m", "benchmarks.resident_memory", file]
    printed = subprocess.check_output(command, cwd=Path(__file__).parent.parent)
    return [int(nbytes) / 1e6 for nbytes in printed.split()]


def before_and_after(dense_mb, packed_mb):
    return f"{packed_mb:.1f} of {dense_mb:.1f} MB, {dense_mb / packed_mb:.1f}x less"


@pytest.fixture(scope="module")
def packed_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("distilbert") / "packed.safetensors"
    tsx.save(tsx.compress(distilbert(), [PRUNE, INT4]).pack(), file)
    return file


@pytest.mark.parametrize("threads", THREADS)
def bench_inference(compare, threads, packed_file, tmp_path):
    torch.set_num_threads(threads)
    packed, dense = tsx.load(distilbert(), packed_file), finalized(PRUNE, INT4)
    int8, ids, sizes = dynamic_int8(dense), token_ids(4, 48), {}
    if threads == THREADS[-1]:
        save_file(dense.state_dict(), tmp_path / "dense")
        files = (tmp_path / "dense", packed_file)
        sizes["File"] = before_and_after(*(file.stat().st_size / 1e6 for file in files))
        if sys.platform == "linux":
            dense_mb, packed_mb, peak_mb = resident_mb(packed_file)
            sizes["Memory after load"] = before_and_after(dense_mb, packed_mb)
            sizes["Peak in load"] = f"{peak_mb:.0f} MB above the fresh model"

    def hidden_states(model):
        return lambda: model.distilbert(ids).last_hidden_state

    with torch.inference_mode():
        compare(
            "DistilBERT inference",
            f"4 x 48 tokens, {plural(threads, 'thread')}",
            hidden_states(packed),
            {"dense": hidden_states(dense), "torch dynamic int8": hidden_states(int8)},
            check=within({"dense": 1e-5, "torch dynamic int8": 0.2}),
            facts=sizes,
            seconds=5,
        )


RAMP = tsx.Prune(BLOCKS, sparsity=0.9, schedule=tsx.Schedule(end=1000, initial=0.89))
STEPS = {
    "30% sparse": tsx.Prune(BLOCKS, sparsity=0.3),
    "90% sparse": PRUNE,
    "89% sparse, with new masks every step": RAMP,
}


@pytest.mark.parametrize(
    ("case", "threads"),
    [(case, ALL_THREADS) for case in STEPS] + [("90% sparse", n) for n in THREADS[:-1]],
)
def bench_training_step(compare, case, threads):
    torch.set_num_threads(threads)
    rules, model, batch = [STEPS[case], INT4], distilbert(), sentences()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # finalize() warns that the schedule has not ended
        dense = finalized(*rules)
    compare(
        "DistilBERT training",
        f"A step in int4, {case}, {plural(threads, 'thread')}",
        training_step(model, batch, tsx.compress(model, rules)),
        {"a dense step": training_step(dense, batch)},
        check=within(1e-3),
        seconds=50 if case == "30% sparse" else 0,
    )


def run_beside_a_step(compare, row, ours, check):
    peers = {"a dense step": training_step(distilbert(), sentences())}
    compare("DistilBERT training", row, ours, peers, check=check, seconds=0)


@pytest.mark.parametrize("scope", ["layer", "global"])
def bench_mask_update(compare, scope):
    torch.set_num_threads(ALL_THREADS)
    model, ramp = distilbert(), tsx.Schedule(end=1000, initial=0.8)
    rule = tsx.Prune(BLOCKS, sparsity=0.9, scope=scope, schedule=ramp)
    compressor = tsx.compress(model, [rule, INT4])
    mask = model.distilbert.transformer.layer[0].ffn.lin1.mask
    kept = int(mask.sum())

    def has_pruned_more(*_):
        assert int(mask.sum()) < kept

    row = f"Updating every mask, {scope} scope, {plural(ALL_THREADS, 'thread')}"
    run_beside_a_step(compare, row, compressor.step, has_pruned_more)


@pytest.mark.parametrize("verb", ["Packing", "Loading"])
def bench_packing_and_loading(compare, verb, packed_file):
    torch.set_num_threads(ALL_THREADS)
    fresh = [distilbert() for _ in range(FEWEST_CALLS)]  # each load needs a new model
    if verb == "Packing":
        calls = [tsx.compress(model, [PRUNE, INT4]).pack for model in fresh]
    else:
        calls = [partial(tsx.load, model, packed_file) for model in fresh]
    expected = finalized(PRUNE, INT4).distilbert.transformer.layer[5].ffn.lin2.weight

    def holds_the_weights(name, model, loss):
        assert torch.equal(model.distilbert.transformer.layer[5].ffn.lin2.weight, expected)

    row = f"{verb}, {plural(ALL_THREADS, 'thread')}"
    run_beside_a_step(compare, row, lambda: calls.pop()(), holds_the_weights)
