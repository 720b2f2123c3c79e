"""Times Whisper and a mixture of experts, compressed by the command's default rules."""

import copy
import io
import shutil
import subprocess
from functools import cache, partial

import pytest
import torch
import transformers

import torchsparse_ext as tsx
from torchsparse_ext.cli.flag_rules import Flags

from .harness import THREADS, plural, within

SPEECH = (
    "The library is open until eight in the evening, and anyone who lives nearby can join for "
    "free. Children have a whole floor to themselves, but many of the books are still in boxes."
)


def packed_copy(dense):
    rules = Flags(None, None, None, None, None).rules(model := copy.deepcopy(dense), False)
    return tsx.compress(model, rules).pack()


def megabytes(packed, dense):
    return (
        " of ".join(f"{tsx.report(model).nbytes / 1e6:,.0f}" for model in (packed, dense)) + " MB"
    )


@cache
def whisper():
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    rate, samples = wavfile.read(
        io.BytesIO(subprocess.check_output(["espeak-ng", "--stdout", SPEECH]))
    )
    sound = resample_poly(samples / 32768, 16000, rate)
    features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
    dense = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    return dense, packed_copy(dense), features


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng, to make the speech")
@pytest.mark.filterwarnings("ignore:Reached EOF prematurely")  # a pipe's header has no length
@pytest.mark.parametrize("threads", THREADS)
def bench_whisper(compare, threads):
    torch.set_num_threads(threads)
    dense, packed, features = whisper()

    def check(name, ours, theirs):
        assert torch.isin(theirs, ours).float().mean() > 0.9, f"{name} hears other words"

    compare(
        "Whisper",
        f"whisper-tiny, {plural(threads, 'thread')}",
        partial(packed.generate, features, language="en"),
        {"dense": partial(dense.generate, features, language="en")},
        check=check,
        facts={"Memory": megabytes(packed, dense)},
        seconds=5,
    )


@cache
def mixture():
    """Qwen3-MoE with random weights: 4 blocks, each with 32 experts of which a token takes 4."""
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 768, "vocab_size": 32000}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64}
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=4, num_experts=32, num_experts_per_tok=4, **sizes, **heads
    )
    packed = packed_copy(transformers.AutoModelForCausalLM.from_config(config).eval())
    with pytest.warns(UserWarning, match="does not quantize its input"):
        return tsx.unpack(copy.deepcopy(packed)), packed


@torch.inference_mode()
def write(model, implementation=None):
    """Return the logits of 8 given tokens, which are fed one at a time."""
    if implementation:
        model.set_experts_implementation(implementation)
    cache = transformers.DynamicCache(config=model.config)
    ids = torch.arange(100, 108).view(-1, 1, 1)
    return torch.cat([model(token, past_key_values=cache).logits for token in ids])


@pytest.mark.parametrize("threads", THREADS)
def bench_mixture(compare, threads):
    torch.set_num_threads(threads)
    dense, packed = mixture()
    compare(
        "A mixture of experts",
        f"8 tokens, {plural(threads, 'thread')}",
        partial(write, packed),
        {f"dense, `{how}`": partial(write, dense, how) for how in ("eager", "grouped_mm")},
        check=within(0.1),  # rounded inputs, which may send a token to another expert
        facts={"Memory": megabytes(packed, dense)},
        seconds=3,
    )
