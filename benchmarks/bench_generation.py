"""Times packed language models, through plain `generate`, against llama.cpp's Q4_0.

    make bench-generation ARGS="-k 'smollm2 and write128 and threads1 and int4'"

The selected cases that differ only in their variant are timed together, in the same rounds as
llama.cpp. Writing is given by the step, which is one token for each sequence.
"""

import statistics
from functools import cache, lru_cache
from typing import NamedTuple

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import torchsparse_ext as tsx

from . import llama_engine
from .decoders import DECODERS, packed_folder, q4_0_file
from .engines import versions
from .generation_jobs import Case, LlamaJob, OurJob
from .harness import ALL_THREADS, memory_bandwidth, plural, within
from .language_models import BLOCKS
from .tables import milliseconds
from .turns import time_in_turns

pytestmark = [
    pytest.mark.skipif(not llama_engine.IS_INSTALLED, reason=llama_engine.HOW_TO_INSTALL),
    pytest.mark.usefixtures("compare"),  # restores the thread count
]

SECONDS = 2  # for all rounds of one model, case and thread count


def rules(bits, group_size=32, sparsity=None):
    return [
        *([tsx.Prune(BLOCKS, sparsity=sparsity)] if sparsity else []),
        tsx.Quantize(BLOCKS, bits, group_size=group_size, grid="full_range"),
        tsx.Quantize("embed_tokens|lm_head", 8, group_size=None),
        tsx.QuantizeActivations(nn.Linear, symmetric=False),
    ]


VARIANTS = {
    "int4": ("4 bits", rules(4)),
    "int3": ("3 bits", rules(3)),
    "int2": ("2 bits", rules(2)),
    "sparse50": ("50% sparse int4", rules(4, 256, 0.5)),
    "sparse70": ("70% sparse int4", rules(4, 256, 0.7)),
}
CASES = {
    "write128": Case("Writing at 128", 1, 128, steps=32),
    "write2048": Case("Writing at 2,048", 1, 2048, steps=16),
    "batch8": Case("Writing 8 sequences at 64", 8, 64, steps=8),
    "read128": Case("Reading 128", 1, 128),
    "read1024": Case("Reading 1,024", 1, 1024),
}
GRID = {  # the variants, by model and case
    "smollm2": {key: ["int4"] for key in CASES} | {"write128": VARIANTS, "read128": VARIANTS},
    "llama500m": {key: ["int4"] for key in ("write128", "batch8", "read128")},
}

FLASH, NO_FLASH = "llama.cpp Q4_0, flash attention", "llama.cpp Q4_0, no flash attention"

# Errors relative to the norm of the logits, with figures from a Zen 3. Q4_0 is 0.28 from the
# float SmolLM2 and 0.57 from the random weights; another prompt's logits are 0.8 and 1.4 away. Ours
# are up to 0.12 from their references, since one input that rounds the other way moves later ones.
LLAMA_TOLERANCES, OUR_TOLERANCE = {"smollm2": 0.4, "llama500m": 0.75}, 0.2
# Pruned by magnitude to 70%, SmolLM2 amplifies that: unfused, its steps are 0.19 from one pass.
OUR_TOLERANCES = dict.fromkeys(VARIANTS, OUR_TOLERANCE) | {"sparse70": 0.35}


class Setting(NamedTuple):
    model: str
    case: Case
    threads: int


EVERYTHING = [
    pytest.param(Setting(model, CASES[key], n), variant, id=f"{model}-{key}-threads{n}-{variant}")
    for model, cases in GRID.items()
    for key, variants in cases.items()
    for n in sorted({1, min(2, ALL_THREADS)}, reverse=True)  # the first also fills the caches
    for variant in variants
]
WRITING = [each for each in EVERYTHING if each.values[0].case.is_writing]


def shapes_timed(model, variant):
    return tuple(sorted({CASES[key].shape for key, own in GRID[model].items() if variant in own}))


def llama_file(model):
    return q4_0_file(DECODERS[model], shapes_timed(model, "int4"))


@lru_cache(maxsize=len(VARIANTS))
def packed_model(model, variant):
    """Return the model, its logits before packing, and the size of its file."""
    shapes = shapes_timed(model, variant)
    folder, expected = packed_folder(DECODERS[model], variant, VARIANTS[variant][1], shapes)
    nbytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return AutoModelForCausalLM.from_pretrained(folder), expected, nbytes


@lru_cache(maxsize=len(VARIANTS))
def our_job(model, case, variant):
    return OurJob(packed_model(model, variant)[0], case)


def rivals(case):
    """Flash attention reads faster; for writing, it depends on the context and the batch."""
    return [FLASH, NO_FLASH] if case.is_writing else [FLASH]


@lru_cache(maxsize=2)
def llama_job(model, case, name):
    return LlamaJob(llama_file(model)[0], case, flash_attention=name == FLASH)


def check_logits(name, found, expected, tolerance):
    """Compare without each token's mean logit, which is large and changes no probability."""
    within(tolerance)(name, *(logits - logits.mean(-1, True) for logits in (found, expected)))


def checked_llama(setting, name):
    model, case, _ = setting
    job = llama_job(model, case, name)
    expected = llama_file(model)[1][case.shape]
    check_logits(name, job.first_logits(), expected, LLAMA_TOLERANCES[model])
    return job


def checked_variant(setting, variant):
    model, case, _ = setting
    job, before_packing = our_job(model, case, variant), packed_model(model, variant)[1]
    (logits, ids), tolerance = job.logits(), OUR_TOLERANCES[variant]
    assert logits.shape[1] == case.steps, f"{variant} stopped after {logits.shape[1]} steps"
    check_logits(f"{variant}, packed,", logits[:, 0], before_packing[case.shape], tolerance)
    if case.is_writing:
        check_logits(f"{variant}, fused,", logits, job.unfused_logits(ids), tolerance)
    return job


@cache
def measure(setting, variants):
    """Return the seconds a step of llama.cpp and of each of `variants`, by round."""
    jobs = {name: checked_llama(setting, name) for name in rivals(setting.case)}
    jobs |= {variant: checked_variant(setting, variant) for variant in variants}
    samples = time_in_turns(jobs, SECONDS)
    return {name: [call / setting.case.steps for call in calls] for name, calls in samples.items()}


def measure_selected(benchmark, request, setting):
    """Time the variants that this run, after `-k`, has for `setting`."""
    torch.set_num_threads(setting.threads)
    cases = (item.callspec.params for item in request.session.items if item.path == request.path)
    variants = dict.fromkeys(case["variant"] for case in cases if case["setting"] == setting)
    return benchmark.pedantic(measure, (setting, tuple(variants)))


@pytest.mark.parametrize(("setting", "variant"), EVERYTHING)
def bench_speed(benchmark, request, setting, variant):
    """Record our times as `samples`. pytest-benchmark's own figures time only `measure`."""
    benchmark.group = f"{DECODERS[setting.model].title} against llama.cpp"
    samples = measure_selected(benchmark, request, setting)
    peer_samples = {name: samples[name] for name in rivals(setting.case)}
    benchmark.extra_info.update(
        section=plural(setting.threads, "thread"),
        row=f"Ours, {VARIANTS[variant][0]}",
        column=setting.case.title,
        threads=setting.threads,
        samples=samples[variant],
        peers={name: statistics.median(times) for name, times in peer_samples.items()},
        peer_samples=peer_samples,
        rivals=list(peer_samples),
        versions=versions(llama_engine.PACKAGES),
    )


def cache_numbers(config, case):
    """Return how many keys and values a step reads, on average."""
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return per_token * case.sequences * (case.tokens + case.steps // 2)


@pytest.mark.parametrize(("setting", "variant"), WRITING)
def bench_writing_costs(benchmark, request, setting, variant):
    """Show the same times against those of reading the file and the cache once from memory."""
    model, case, threads = setting
    benchmark.group = f"A step of writing, {plural(threads, 'thread')}"
    samples = measure_selected(benchmark, request, setting)
    ours = statistics.median(samples[variant])
    theirs = min(statistics.median(samples[name]) for name in rivals(case))

    job, bandwidth = our_job(model, case, variant), memory_bandwidth(threads)
    numbers = cache_numbers(job.model.config, case)
    our_bytes = packed_model(model, variant)[2] + numbers * job.cache.layers[0].keys.itemsize
    their_bytes = llama_file(model)[0].stat().st_size + numbers * torch.float16.itemsize
    between_steps, around_steps = job.seconds_outside_forward()
    benchmark.extra_info.update(
        row=f"{DECODERS[model].title}, {VARIANTS[variant][0]}: {case.title.lower()}",
        peers=None,
        facts={
            "Ours": milliseconds(ours),
            "llama.cpp": milliseconds(theirs),
            "Memory bandwidth": f"{bandwidth / 1e9:.1f} GB/s",
            "Our share": f"{our_bytes / ours / bandwidth:.0%}",
            "llama.cpp's share": f"{their_bytes / theirs / bandwidth:.0%}",
            "`generate` itself, each step": milliseconds(between_steps),
            "`generate` itself, once a call": milliseconds(around_steps),
        },
    )
