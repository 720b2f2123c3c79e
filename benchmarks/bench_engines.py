"""Times whole packed encoders against the int8 of ONNX Runtime and OpenVINO.

    make bench-engines ARGS="-k 'minilm and sparse90 and threads1 and 4x48'"

A case is one variant of ours, on one model, thread count and shape. The selected cases that differ
only in their variant are timed together, in the same rounds as the engines and dense PyTorch.
"""

import statistics
from functools import cache, lru_cache, partial
from typing import NamedTuple

import pytest
import torch

import torchsparse_ext as tsx

from . import engines
from .encoders import BLOCKS, ENCODERS, Encoder
from .harness import ALL_THREADS, plural, within
from .turns import time_in_turns

pytestmark = pytest.mark.skipif(
    bool(engines.MISSING),
    reason=f"needs {', '.join(engines.MISSING)}; `make bench-engines` installs them and runs it",
)

SECONDS = 4  # for all rounds of one model, thread count and shape
DENSE, ONNXRUNTIME, OPENVINO = "Dense PyTorch", "ONNX Runtime int8", "OpenVINO int8"
OPENVINO_STATIC = "OpenVINO int8, static shape"
ENGINES = [ONNXRUNTIME, OPENVINO, OPENVINO_STATIC]

INT4 = tsx.Quantize(BLOCKS, 4, group_size=256)
INT8_INPUTS = tsx.QuantizeActivations(BLOCKS, symmetric=False)
VARIANTS = {
    "sparse90": ("90% sparse int4", [tsx.Prune(BLOCKS, sparsity=0.9), INT4]),
    "sparse70": ("70% sparse int4", [tsx.Prune(BLOCKS, sparsity=0.7), INT4]),
    "unpruned8": ("unpruned, 8 bits", [tsx.Quantize(BLOCKS, 8, group_size=None)]),
    "unpruned7": ("unpruned, 7 bits", [tsx.Quantize(BLOCKS, 7, group_size=None)]),
}

# Errors relative to the norm of the hidden states, with figures from a Zen 3. The engines are 0.13
# to 0.35 from the float model; a text model without one of its blocks is 0.45 or more from it. Ours
# are up to 0.05 from their reference, since one input that rounds the other way moves later ones.
ENGINE_TOLERANCE, OUR_TOLERANCE = 0.4, 0.1


class Setting(NamedTuple):
    encoder: Encoder
    threads: int
    shape: tuple


SETTINGS = {
    f"{key}-threads{threads}-{'x'.join(map(str, shape))}": Setting(encoder, threads, shape)
    for key, encoder in ENCODERS.items()
    for threads in sorted({1, min(2, ALL_THREADS)})
    for shape in encoder.shapes
}


def hidden_states(model, inputs):
    with torch.inference_mode():
        return model(**inputs).last_hidden_state


def answers_by_shape(encoder, model):
    return {shape: hidden_states(model, encoder.inputs(shape)) for shape in encoder.shapes}


@lru_cache(maxsize=1)
def dense_model(encoder):
    return encoder.load()


@lru_cache(maxsize=len(VARIANTS))
def packed_model(encoder, variant):
    """Return the packed model, and its answers before packing, which are float products."""
    model = encoder.load()
    compressor = tsx.compress(model, [*VARIANTS[variant][1], INT8_INPUTS])
    expected = answers_by_shape(encoder, model)
    return compressor.pack(), expected


@lru_cache(maxsize=1)
def engines_for_any_shape(encoder, threads):
    return {
        ONNXRUNTIME: engines.onnxruntime_int8(encoder, threads),
        OPENVINO: engines.openvino_int8(encoder, threads),
    }


def checked_peers(setting, inputs):
    """Return the calls of dense PyTorch and of the engines, which must agree with it."""
    encoder, threads, _ = setting
    arrays = engines.as_arrays(inputs)
    runners = {
        **engines_for_any_shape(encoder, threads),
        OPENVINO_STATIC: engines.openvino_int8(encoder, threads, shaped_like=arrays),
    }
    calls = {DENSE: partial(hidden_states, dense_model(encoder), inputs)}
    expected = calls[DENSE]()
    for name, run in runners.items():
        calls[name] = partial(run, arrays)
        within(ENGINE_TOLERANCE)(name, torch.tensor(calls[name]()), expected)
    return calls


def checked_variant(setting, variant, inputs):
    model, expected = packed_model(setting.encoder, variant)
    call = partial(hidden_states, model, inputs)
    within(OUR_TOLERANCE)(variant, call(), expected[setting.shape])
    return call


@cache
def measure(setting, variants):
    """Return the seconds of each peer and of each of `variants`, by round."""
    torch.set_num_threads(setting.threads)
    inputs = setting.encoder.inputs(setting.shape)
    ours = {variant: checked_variant(setting, variant, inputs) for variant in variants}
    return time_in_turns(checked_peers(setting, inputs) | ours, SECONDS)


def selected_variants(request, setting):
    """Return the variants that this run, after `-k`, times on `setting`."""
    cases = (item.callspec.params for item in request.session.items if item.path == request.path)
    return tuple(case["variant"] for case in cases if case["setting"] == setting)


@pytest.mark.usefixtures("compare")  # restores the thread count
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def bench_encoder(benchmark, request, setting, variant):
    """Record our times as `samples`. pytest-benchmark's own figures time only `measure`."""
    benchmark.group = f"{setting.encoder.title} against int8 engines"
    samples = benchmark.pedantic(measure, (setting, selected_variants(request, setting)))
    peer_samples = {name: samples[name] for name in (DENSE, *ENGINES)}
    benchmark.extra_info.update(
        section=plural(setting.threads, "thread"),
        row=f"Ours, {VARIANTS[variant][0]}",
        column=setting.encoder.describe(setting.shape),
        threads=setting.threads,
        samples=samples[variant],
        peers={name: statistics.median(times) for name, times in peer_samples.items()},
        peer_samples=peer_samples,
        rivals=ENGINES,
        versions=engines.versions(engines.PACKAGES),
    )
