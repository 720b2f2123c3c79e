"""Prints the peak memory of `torchsparse-ext compress` on a large checkpoint with random weights.

    python -m benchmarks.command_memory llama-3b
    python -m benchmarks.command_memory llama-1gb --blocks 4 -- --calibration text.txt

Whatever follows `--` goes to the command. The checkpoint is kept in build/checkpoints.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch
import transformers
from safetensors.torch import save_file

from .build_cache import BUILD, made_once

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sizes(blocks, hidden, inner, vocabulary, **others):
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
    return dict(zip(names, (blocks, hidden, inner, vocabulary), strict=True)) | others


TIED = {"num_key_value_heads": 8, "tie_word_embeddings": True}
MODELS = {
    "llama-3b": ("LlamaForCausalLM", sizes(28, 3072, 8192, 128256, num_attention_heads=24, **TIED)),
    "llama-1gb": ("LlamaForCausalLM", sizes(32, 1024, 4096, 49152, num_attention_heads=16, **TIED)),
    # The shape of Qwen2.5-0.5B, a quarter of whose weights are its embedding.
    "qwen-1gb": (
        "Qwen2ForCausalLM",
        sizes(24, 896, 4864, 151936, num_attention_heads=14, **TIED | {"num_key_value_heads": 2}),
    ),
    "bert-1gb": ("BertModel", sizes(36, 1024, 4096, 49152, num_attention_heads=16)),
}

# The peak is read in the process itself: a child's rusage starts from its parent's.
COMMAND = """
import sys
from benchmarks.memory import resident
from torchsparse_ext.cli import compressing, main
before = resident("VmRSS")
status = main(sys.argv[1:])
print(before, resident("VmHWM"))
sys.exit(status)
"""


def write_checkpoint(name, blocks, folder):
    """Write a shard for each tensor, in bfloat16, without ever holding the model."""
    cls, options = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    config = cls.config_class(**options | {"num_hidden_layers": blocks}, dtype="bfloat16")
    config.architectures = [cls.__name__]
    with torch.device("meta"):
        shapes = {key: parameter.shape for key, parameter in cls(config).named_parameters()}
    files = {
        key: f"model-{n:05}-of-{len(shapes):05}.safetensors" for n, key in enumerate(shapes, 1)
    }
    noise = 0.02 * torch.randn(1 << 22, dtype=torch.bfloat16)  # repeating it is quicker
    for key, shape in shapes.items():
        values = noise[int(torch.randint(1 << 20, ())) :][: shape.numel()]
        values = values.repeat(-(-shape.numel() // len(values)))[: shape.numel()].view(shape)
        is_gain = len(shape) == 1 and key.endswith("weight")
        save_file({key: values + 1 if is_gain else values}, folder / files[key], {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--blocks", type=int, help="fewer than the model has, to save time")
    options, flags = parser.parse_known_args()
    blocks = options.blocks or MODELS[options.model][1]["num_hidden_layers"]
    write = partial(write_checkpoint, options.model, blocks)
    folder = made_once(BUILD / "checkpoints" / f"{options.model}-{blocks}", write)
    size, start = sum(f.stat().st_size for f in folder.glob("*.safetensors")), time.monotonic()
    with tempfile.TemporaryDirectory(dir=BUILD) as out:
        arguments = ["compress", folder, "--out", out, *(flag for flag in flags if flag != "--")]
        output = subprocess.check_output([sys.executable, "-c", COMMAND, *arguments], text=True)
    *table, last = output.splitlines()
    before, peak = map(int, last.split())
    print(*table, sep="\n")
    print(
        f"Checkpoint {size / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, added to the imports "
        f"{(peak - before) / size:.0%} of the checkpoint, in {time.monotonic() - start:.0f} s"
    )


if __name__ == "__main__":
    main()
