"""The CPU time of each model-level call on 30 and on 300 tiny blocks. 10x is linear growth."""

import copy
import gc
import io
import statistics
import time
from contextlib import redirect_stdout
from functools import cache, partial

import pytest
import torch
import transformers
from torch import nn

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers
from torchsparse_ext import cli
from torchsparse_ext.compat import deepspeed

from .tables import times

FEW, MANY, LIMIT = 30, 300, 15
ROUNDS_OF_FEW = 3
BLOCKS = r"\.layers?\.|^\d"
RULES = [tsx.Prune(BLOCKS, 0.5), tsx.Quantize(BLOCKS, 4)]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
TOKENS = torch.arange(64).view(4, 16)
DEEPSPEED = {
    "compression_training": {
        "sparse_pruning": {
            "shared_parameters": {"enabled": True, "method": "l1", "schedule_offset": 0},
            "different_groups": {"all": {"params": {"dense_ratio": 0.5}, "modules": ["_proj"]}},
        }
    }
}

transformers.utils.logging.disable_progress_bar()


def llama(blocks):
    config = transformers.LlamaConfig(num_hidden_layers=blocks, **SIZES)
    return transformers.LlamaForCausalLM(config).eval()


def bert(blocks):
    config = transformers.BertConfig(num_hidden_layers=blocks, **SIZES)
    return transformers.BertModel(config).eval()


def sequential(blocks):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(blocks)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)  # or the later layers would see a constant
    return model


def in_training(blocks):
    return tsx.compress(llama(blocks), RULES).model


@cache
def shared(state, blocks):
    """Return a "dense", "training" or "packed" Llama, for the calls that leave it as it is."""
    model = llama(blocks) if state == "dense" else in_training(blocks)
    return tsx.pack(model) if state == "packed" else model


# Each function below does the set-up for one number of blocks, and returns the call to time.


def compress(rules, blocks, folder):
    return partial(tsx.compress, llama(blocks), rules)


def keep_layers(blocks, folder):
    return compress([tsx.KeepLayers(r"\.layers$", list(range(0, blocks, 2)))], blocks, folder)


def optimizer_step(blocks, folder):
    model, rule = llama(blocks), tsx.Prune(BLOCKS, 0.5, schedule=tsx.Schedule(end=10))
    compressor, optimizer = tsx.compress(model, rule), torch.optim.AdamW(model.parameters())
    compressor.attach(optimizer)

    def step():
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()

    return step


def calibrate(build, rule, blocks, folder):
    batch = torch.randn(64, 16) if build is sequential else TOKENS
    return partial(tsx.compress(build(blocks), rule).calibrate, [batch])


def finish(method, blocks, folder):
    return getattr(tsx.compress(llama(blocks), RULES), method)


def state_dict(state, blocks, folder):
    return shared(state, blocks).state_dict


def load_state_dict(source, state, blocks, folder):
    model = shared(state, blocks) if source == state else in_training(blocks)
    return partial(model.load_state_dict, shared(source, blocks).state_dict())


def save(state, blocks, folder):
    return partial(tsx.save, shared(state, blocks), folder / "model.safetensors")


def load(state, blocks, folder):
    save(state, blocks, folder)()
    return partial(tsx.load, llama(blocks), folder / "model.safetensors")


def save_pretrained(state, blocks, folder):
    return partial(shared(state, blocks).save_pretrained, folder)


def from_pretrained(state, blocks, folder):
    save_pretrained(state, blocks, folder)()
    return partial(transformers.LlamaForCausalLM.from_pretrained, folder)


def report(state, blocks, folder):
    model = shared(state, blocks)
    return lambda: str(tsx.report(model))


def deepcopy(state, blocks, folder):
    return partial(copy.deepcopy, shared(state, blocks))


def distillation(blocks, folder):
    student, teacher = shared("training", blocks), shared("dense", blocks)
    return lambda: tsx.Distillation(student, teacher)(TOKENS)


def inspect(state, blocks, folder):
    save(state, blocks, folder)()

    def run():
        with redirect_stdout(io.StringIO()):
            assert cli.main(["inspect", str(folder / "model.safetensors")]) == 0

    return run


def init_compression(blocks, folder):
    return partial(deepspeed.init_compression, llama(blocks), DEEPSPEED)


def redundancy_clean(blocks, folder):
    return partial(deepspeed.redundancy_clean, init_compression(blocks, folder)(), DEEPSPEED)


REFIT = tsx.Refit(iterations=2)  # more iterations would only hide the growth of the rest
CALIBRATED = {
    "wanda": tsx.Prune(BLOCKS, 0.5, criterion="wanda"),
    "sparsegpt": tsx.Prune(BLOCKS, 0.5, criterion="sparsegpt"),
    "refit": tsx.Prune(BLOCKS, 0.5, criterion=REFIT),
    "global refit": tsx.Prune(BLOCKS, 0.5, criterion=REFIT, scope="global"),
    "gptq": tsx.Quantize(BLOCKS, 4, rounding="gptq"),
    "static ranges": tsx.QuantizeActivations(BLOCKS, static=True),
}
STRUCTURED = [
    tsx.Prune("up_proj", 0.5, pattern="rows"),
    tsx.Prune("o_proj", 0.5, pattern="heads"),
]
CALLS = {
    "`compress`, unstructured": partial(compress, RULES),
    "`compress`, global": partial(compress, [tsx.Prune(BLOCKS, 0.5, scope="global")]),
    "`compress`, rows and heads": partial(compress, STRUCTURED),
    "`compress`, `KeepLayers`": keep_layers,
    "A training step": optimizer_step,
    **{f"`calibrate`, {name}": partial(calibrate, llama, r) for name, r in CALIBRATED.items()},
    "`calibrate`, wanda, BERT": partial(calibrate, bert, CALIBRATED["wanda"]),
    "`calibrate`, wanda, `nn.Sequential`": partial(calibrate, sequential, CALIBRATED["wanda"]),
    "`calibrate`, refit, `nn.Sequential`": partial(calibrate, sequential, CALIBRATED["refit"]),
    "`finalize`": partial(finish, "finalize"),
    "`pack`": partial(finish, "pack"),
    "`state_dict`, training": partial(state_dict, "training"),
    "`state_dict`, packed": partial(state_dict, "packed"),
    "`load_state_dict`, training": partial(load_state_dict, "training", "training"),
    "`load_state_dict`, dense checkpoint": partial(load_state_dict, "dense", "training"),
    "`load_state_dict`, packed": partial(load_state_dict, "packed", "packed"),
    "`save`, training": partial(save, "training"),
    "`save`, packed": partial(save, "packed"),
    "`load`, training": partial(load, "training"),
    "`load`, packed": partial(load, "packed"),
    "`save_pretrained`": partial(save_pretrained, "packed"),
    "`from_pretrained`": partial(from_pretrained, "packed"),
    "`report`": partial(report, "packed"),
    "`copy.deepcopy`, training": partial(deepcopy, "training"),
    "`copy.deepcopy`, packed": partial(deepcopy, "packed"),
    "`Distillation`": distillation,
    "`torchsparse-ext inspect`, training": partial(inspect, "training"),
    "`torchsparse-ext inspect`, packed": partial(inspect, "packed"),
    "DeepSpeed's `init_compression`": init_compression,
    "DeepSpeed's `redundancy_clean`": redundancy_clean,
}
# The same call on a dense model, where part of the work is torch's or Transformers' own.
ON_DENSE = {
    load_state_dict: partial(load_state_dict, "dense", "dense"),
    save_pretrained: partial(save_pretrained, "dense"),
    from_pretrained: partial(from_pretrained, "dense"),
    deepcopy: partial(deepcopy, "dense"),
}


def cpu_seconds(call):
    gc.freeze()  # or the collector would also walk the other benchmarks' models
    start = time.process_time()
    call()
    seconds = time.process_time() - start
    gc.unfreeze()
    return seconds


@cache
def seconds_of_few_and_many(set_up, folder):
    set_up(2, folder)()  # imports and other work of a first call
    few = statistics.median(cpu_seconds(set_up(FEW, folder)) for _ in range(ROUNDS_OF_FEW))
    return few, cpu_seconds(set_up(MANY, folder))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    yield tmp_path_factory.mktemp("scaling")
    shared.cache_clear()


@pytest.mark.usefixtures("compare")  # for its one thread and its seed
@pytest.mark.parametrize("row", CALLS)
def bench_scaling(benchmark, folder, row):
    benchmark.group, set_up = "Ten times the blocks", CALLS[row]
    few, many = benchmark.pedantic(seconds_of_few_and_many, (set_up, folder))
    dense_growth = None
    if on_dense := ON_DENSE.get(getattr(set_up, "func", None)):
        dense_few, dense_many = seconds_of_few_and_many(on_dense, folder)
        dense_growth = dense_many / dense_few
    facts = {
        f"{FEW} blocks": f"{1e3 * few:,.0f} ms",
        f"{MANY} blocks": f"{1e3 * many:,.0f} ms",
        "Growth": times(many / few),
        f"Within {LIMIT}x": "yes" if many <= LIMIT * few else "**no**",
        "Growth on a dense model": times(dense_growth),
    }
    benchmark.extra_info.update(row=row, column=None, peers=None, facts=facts)
