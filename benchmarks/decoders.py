"""The language models that are timed against llama.cpp, their prompts, and their files.

Files are kept in build/generation, each beside the logits that it should give.
"""

from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers

from . import llama_engine, llama_files
from .build_cache import BUILD, digest, made_once
from .engines import versions

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN_SIZES = {  # those of Qwen2.5-0.5B
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True, eq=False)
class Decoder:
    title: str
    source: str | dict  # a pretrained model's name, or the sizes of one with random weights

    def load(self):
        if isinstance(self.source, str):
            return AutoModelForCausalLM.from_pretrained(self.source, dtype=torch.float32)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return AutoModelForCausalLM.from_config(LlamaConfig(**self.source)).eval()

    def folder(self, kind, *inputs):
        name = f"{kind}-{digest(self.source, text(), *inputs)}"
        return BUILD / "generation" / self.title.replace(" ", "-") / name


DECODERS = {
    "smollm2": Decoder("SmolLM2-135M", SMOLLM2),
    "llama500m": Decoder("Llama-shaped 0.5B", QWEN_SIZES),
}


@cache
def text():
    """Return the token ids of a chapter of Python's language reference."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    return tokenizer(" ".join(topics["specialnames"].split()), verbose=False)["input_ids"]


def prompt(sequences, tokens):
    return torch.tensor(text()[: sequences * tokens]).view(sequences, tokens)


@torch.inference_mode()
def save_next_logits(model, shapes, folder):
    logits = {shape: model(prompt(*shape), logits_to_keep=1).logits[:, 0] for shape in shapes}
    torch.save(logits, folder / "logits.pt")


@cache
def q4_0_file(decoder, shapes):
    """Return the file, and the float model's logits for the token after a prompt of each shape."""

    def fill(folder):
        model = decoder.load()
        save_next_logits(model, shapes, folder)
        llama_files.write_quantized(model, folder / "q4_0.gguf")

    folder = made_once(decoder.folder("q4_0", shapes, versions(llama_engine.PACKAGES)), fill)
    return folder / "q4_0.gguf", torch.load(folder / "logits.pt")


def packed_folder(decoder, name, rules, shapes):
    """Return the folder, and the model's logits before packing, which are float products."""

    def fill(folder):
        model = decoder.load()
        compressor = tsx.compress(model, rules)
        save_next_logits(model, shapes, folder)
        compressor.pack().save_pretrained(folder)

    folder = made_once(decoder.folder(name, shapes, rules), fill)
    return folder, torch.load(folder / "logits.pt")
