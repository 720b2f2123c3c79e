"""Exported files in llama.cpp itself: its tokens, and its logits."""

from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer

import torchsparse_ext as tsx
from benchmarks import llama_engine
from tests.exporting import decoders
from tests.exporting.decoders import BLOCKS, GRIDS, TEXTS, decoder, packed
from torchsparse_ext.cli import main

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def exported(model, folder, *args, **kwargs):
    tsx.export(packed(model, folder, *args, **kwargs), folder / "model.gguf", "gguf")
    return folder / "model.gguf"


@torch.no_grad()
def divergence(model, file, ids):
    """Return the mean KL divergence of llama.cpp's next token from the model's."""
    context = llama_engine.Context(file, 1, ids.shape[1], flash_attention=False)
    context.set_threads(torch.get_num_threads())
    theirs = torch.tensor(context.forward(ids.numpy(), ids.shape[1])).log_softmax(-1)
    ours = model(ids).logits.float().log_softmax(-1)
    return float((ours.exp() * (ours - theirs)).sum(-1).mean())


def tokenizer_in(file):
    from llama_cpp import Llama

    return Llama(str(file), vocab_only=True, verbose=False)


@pytest.mark.parametrize("family", decoders.FAMILIES)
def test_each_family_gives_our_logits(family, tmp_path):
    file = exported(model := decoder(family), tmp_path)
    # llama.cpp's 8-bit inputs give about 0.0003, and one that flips a router's choice 0.005.
    assert divergence(model, file, decoders.tokens(48)) < (
        0.01 if "experts" in str(model) else 0.002
    )


@pytest.mark.parametrize("family", decoders.FAMILIES)
def test_with_float_weights_each_family_gives_our_logits_closely(family, tmp_path):
    file = exported(model := decoder(family), tmp_path, [tsx.Prune(BLOCKS, 0.25)])
    assert divergence(model, file, decoders.tokens(48)) < 1e-5  # its cache is float16


@pytest.mark.parametrize(
    ("family", "kept"), [("gemma2", [0]), ("gemma3", [0]), ("gemma3", [1]), ("llama3", [1, 0])]
)
def test_a_model_with_dropped_layers_gives_our_logits(family, kept, tmp_path):
    rules = [tsx.KeepLayers("layers$", kept), tsx.Prune(BLOCKS, 0.25)]
    file = exported(model := decoder(family), tmp_path, rules)
    assert divergence(model, file, decoders.tokens(48)) < 1e-5


@pytest.mark.parametrize(
    "grid", ["int2", "int3", "int5", "int6", "asymmetric2", "asymmetric4", "asymmetric5"]
)
def test_each_block_type_gives_our_logits(grid, tmp_path):
    model = decoder("mistral", hidden_size=256, intermediate_size=512, head_dim=64)
    file = exported(model, tmp_path, [tsx.Quantize(".", group_size=256, **GRIDS[grid])])
    assert divergence(model, file, decoders.tokens()) < 0.002


@pytest.mark.parametrize("kind", [*decoders.BYTE_LEVEL, "LlamaTokenizer", "GemmaTokenizer"])
def test_each_kind_of_tokenizer_gives_the_same_tokens(kind, tmp_path):
    if kind in decoders.BYTE_LEVEL:
        tokenizer = decoders.byte_level(kind)
    else:
        tokenizer = decoders.sentencepiece(getattr(transformers, kind))
    theirs = tokenizer_in(exported(decoder(), tmp_path, tokenizer=tokenizer))
    chats = [] if kind == "LlamaTokenizer" else ["<s>user\nHi <think> there</s>\n"]
    for text in (*TEXTS, *chats, decoders.TRAINING_TEXT[0]):
        assert theirs.tokenize(text.encode(), special=True) == tokenizer.encode(text)


def test_smollm2_from_the_bare_command(tmp_path):
    import gguf

    folder, file = tmp_path / "packed", tmp_path / "model.gguf"
    assert main(["compress", SMOLLM2, "--out", str(folder)]) == 0
    assert main(["export", str(folder), "--format", "gguf", "--out", str(file)]) == 0
    assert file.stat().st_size < 100e6
    matrices = [t for t in gguf.GGUFReader(file).tensors if "blk" in t.name and len(t.shape) == 2]
    # llama.cpp repacks Q4_0 for its fast kernels if the rows are a multiple of 8.
    assert {(t.tensor_type.name, t.shape[1] % 8) for t in matrices} == {("Q4_0", 0)}

    theirs, ours = tokenizer_in(file), Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert theirs.metadata["tokenizer.chat_template"] == tokenizer.chat_template
    for text in (*TEXTS, chat, Path(__file__).read_text("utf-8")):
        assert theirs.tokenize(text.encode(), special=True) == ours.encode(text).ids

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([ours.encode(decoders.TRAINING_TEXT[0]).ids[:512]])
    print("KL divergence:", found := divergence(model, file, ids))
    assert found < 0.03
