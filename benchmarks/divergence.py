"""Perplexity, and mean KL divergence from the original model, for llama.cpp's files and ours.

    python -m benchmarks.divergence --test test.txt --calibration valid.txt
    python -m benchmarks.divergence --test test.txt --packed FOLDER...
    python -m benchmarks.divergence --test test.txt --gguf FILE...

The first scores Q4_0 and Q4_K_M, made with an importance matrix. The second scores what
`save_pretrained` or `save` wrote, and the third what `export` wrote, in llama.cpp. The first and
the third need the llama.cpp that `make llama-cpp` installs.
The windows are those of language_models.py. The original's log-probabilities, 1.6 GB for SmolLM2,
are kept in build/divergence.
"""

import argparse
import math
from pathlib import Path
from statistics import mean

import torch
from torch.nn import functional
from transformers import AutoTokenizer

import torchsparse_ext as tsx

from . import llama_engine, llama_files
from .build_cache import BUILD, digest, made_once
from .decoders import SMOLLM2
from .engines import versions
from .language_models import CALIBRATION_WINDOWS, TEST_WINDOWS, WINDOW, dense_model, windows

THEIR_KINDS = ("Q4_0", "Q4_K_M")


def folder_for(name, key):
    return BUILD / "divergence" / name.replace("/", "--") / key


def log_probabilities(logits):
    """Return [WINDOW - 1, vocabulary], for every token of a window but the first."""
    return logits[0, :-1].float().log_softmax(-1)


def original_log_probabilities(name, test):
    """Return an iterator over the original model's, by window."""

    @torch.inference_mode()
    def fill(folder):
        model = dense_model(name)
        for place, ids in enumerate(test.split(1)):
            torch.save(log_probabilities(model(ids).logits), folder / f"{place}.pt")

    folder = made_once(folder_for(name, f"original-{digest(test.tolist())}"), fill)
    return (torch.load(folder / f"{place}.pt", mmap=True) for place in range(len(test)))


def score(name, test, logits_of):
    """Score `logits_of`, a function from [1, WINDOW] ids to logits. The divergence is in nats."""
    original_losses, losses, divergences = [], [], []
    for ids, original in zip(test, original_log_probabilities(name, test), strict=True):
        with torch.inference_mode():
            own = log_probabilities(logits_of(ids[None]))
        original_losses.append(float(functional.nll_loss(original, ids[1:])))
        losses.append(float(functional.nll_loss(own, ids[1:])))
        divergence = functional.kl_div(own, original, reduction="batchmean", log_target=True)
        divergences.append(float(divergence))
    return {
        "perplexity": math.exp(mean(losses)),
        "original perplexity": math.exp(mean(original_losses)),
        "KL divergence": mean(divergences),
    }


def in_llama_cpp(file):
    """Return a function from [1, WINDOW] ids to the logits that llama.cpp gives with `file`."""
    context = llama_engine.Context(file, 1, WINDOW, flash_attention=True)
    context.set_threads(torch.get_num_threads())

    def logits_of(ids):
        context.crop(0)
        return torch.from_numpy(context.forward(ids.numpy(), logits_to_keep=WINDOW))

    return logits_of


def score_gguf(name, test, file):
    return score(name, test, in_llama_cpp(file)) | {"megabytes": file.stat().st_size / 1e6}


def llama_cpp_files(name, calibration):
    """Return llama.cpp's own quantizations of the model, by their names."""

    def fill(folder):
        model = dense_model(name)
        importance = llama_files.importance_matrix(model, calibration)
        for kind in THEIR_KINDS:
            llama_files.write_quantized(model, folder / f"{kind}.gguf", kind, importance)

    key = digest(calibration.tolist(), versions(llama_engine.PACKAGES))
    folder = made_once(folder_for(name, f"llama.cpp-{key}"), fill)
    return {kind: folder / f"{kind}.gguf" for kind in THEIR_KINDS}


def score_packed(name, test, path):
    model = tsx.load(dense_model(name), path)
    files = path.glob("*.safetensors") if path.is_dir() else [path]
    size = {"megabytes": sum(file.stat().st_size for file in files) / 1e6}
    return score(name, test, lambda ids: model(ids).logits) | size


def show(title, figures):
    print(f"{title}:", ", ".join(f"{name} {value:.4g}" for name, value in figures.items()))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=SMOLLM2, help="the original")
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, help="text for llama.cpp's importance matrix")
    parser.add_argument("--packed", type=Path, nargs="+", default=[], help="folders or files")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="files from `export`")
    options = parser.parse_args()
    if not (options.calibration or options.packed or options.gguf):
        parser.error(
            "give --calibration to score llama.cpp's files, or --packed or --gguf for ours"
        )
    if (options.calibration or options.gguf) and not llama_engine.IS_INSTALLED:
        parser.error(f"scoring a GGUF file {llama_engine.HOW_TO_INSTALL}")

    name, tokenizer = options.model, AutoTokenizer.from_pretrained(options.model)
    test = windows(tokenizer, options.test, TEST_WINDOWS)
    if options.calibration:
        calibration = windows(tokenizer, options.calibration, CALIBRATION_WINDOWS)
        for kind, file in llama_cpp_files(name, calibration).items():
            show(f"llama.cpp, {kind} with an importance matrix", score_gguf(name, test, file))
    for file in options.gguf:
        show(f"{file}, in llama.cpp", score_gguf(name, test, file))
    for path in options.packed:
        show(path, score_packed(name, test, path))


if __name__ == "__main__":
    main()
