"""Times a language model's `generate` at batch size 1, with every matrix in int4."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchsparse_ext as tsx

from .harness import THREADS, equal, plural, within

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 24


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("threads", THREADS)
def bench_generate(compare, threads, activations):
    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(MODEL)(
        "The three primary colours are", return_tensors="pt"
    )
    int4 = [tsx.Quantize([nn.Linear, nn.Embedding], 4)]
    dense = tsx.compress(copy.deepcopy(model), int4).finalize()
    packed = tsx.compress(model, int4 + [tsx.QuantizeActivations(nn.Linear)] * activations).pack()

    def generate(model):
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return model.generate(**prompt, **lengths, do_sample=False)

    def check(name, ours, theirs):
        """Compare logits if activations are quantized, since that may change the tokens."""
        if not activations:
            return equal(name, ours, theirs)
        within(0.3)(name, packed(theirs).logits, dense(theirs).logits)

    with torch.inference_mode():
        compare(
            "SmolLM2-135M",
            f"{NEW_TOKENS} tokens, {'int8' if activations else 'float32'} inputs, "
            + plural(threads, "thread"),
            lambda: generate(packed),
            {"dense float32": lambda: generate(dense)},
            check=check,
        )
