"""Perplexity, size and speed of small language models under each criterion and rounding.

    python -m benchmarks.language_models quality --calibration valid.txt --test test.txt
    python -m benchmarks.language_models speed --write-docs

`quality` compresses, packs, saves, reloads and scores; it takes about an hour on one core,
and resumes if it was stopped. `speed` times the models that it saved against the dense model.
"""

import argparse
import json
import math
import re
import statistics
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchsparse_ext as tsx
from torchsparse_ext.rules.recipe import read_recipe

from . import quality_tables
from .harness import seconds_of

ROOT = Path(__file__).parent.parent
MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
BLOCKS = r"\.(layers|h)\.\d+\."
WINDOW, CALIBRATION_WINDOWS, TEST_WINDOWS = 512, 16, 16
PROMPT_TOKENS, ROUNDS = 128, 5

ENDS = "lm_head|embed_tokens|wte"
RECIPE = ROOT / "recipes" / "causal-lm.yaml"
PATTERNS = {"50%": {"sparsity": 0.5}, "2:4": {"pattern": "2:4"}, "70%": {"sparsity": 0.7}}
SCOPES = {"magnitude": "layer", "wanda": "row", "sparsegpt": "layer", "refit": "layer"}
SETTINGS = {
    "dense": None,
    **{f"int4 {r}": [tsx.Quantize(BLOCKS, 4, rounding=r)] for r in ("nearest", "gptq")},
    "int4/32 gptq": [
        tsx.Quantize(BLOCKS, 4, group_size=32, symmetric=False, rounding="gptq"),
        tsx.Quantize(ENDS, 8),
    ],
    "causal-lm.yaml": RECIPE,
    "int3/32 gptq": [
        tsx.Quantize(BLOCKS, 3, group_size=32, symmetric=False, rounding="gptq"),
        tsx.Quantize(ENDS, 8, group_size=32),
    ],
    "int3/32 refit": [replace(r, bits=3) if r.bits == 4 else r for r in read_recipe(RECIPE)],
    **{
        f"{name} {criterion}": [tsx.Prune(BLOCKS, **pattern, criterion=criterion, scope=scope)]
        for name, pattern in PATTERNS.items()
        for criterion, scope in SCOPES.items()
    },
}


def dense_model(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def windows(tokenizer, path, count):
    """Return [count, WINDOW] token ids, from windows spaced evenly over the whole file."""
    text = path.read_text(encoding="utf-8-sig")
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(ids) < count * WINDOW:
        raise SystemExit(f"{path}: has {len(ids)} tokens, and {count * WINDOW} are needed.")
    return ids.unfold(0, WINDOW, len(ids) // count)[:count]


@torch.inference_mode()
def perplexity(model, test):
    return math.exp(statistics.mean(float(model(ids, labels=ids).loss) for ids in test.split(1)))


@torch.inference_mode()
def divergence(dense, model, test):
    """Return the KL divergence of the next token's distribution from `dense`'s, as a mean."""
    means = []
    for ids in test.split(1):
        theirs, ours = (m(ids).logits[0, :-1].log_softmax(1) for m in (dense, model))
        means.append(float((theirs.exp() * (theirs - ours)).sum(1).mean()))
    return statistics.mean(means)


def file_of(folder, name, setting):
    return folder / (re.sub(r"\W+", "-", f"{name} {setting}") + ".safetensors")


def measure_quality(name, setting, options):
    tokenizer, model = AutoTokenizer.from_pretrained(name), dense_model(name)
    path = file_of(options.folder, name, setting)
    if (rules := SETTINGS[setting]) is not None:
        compressor = tsx.compress(model, rules)
        if compressor.needs_calibration:
            compressor.calibrate(
                windows(tokenizer, options.calibration, CALIBRATION_WINDOWS).split(2)
            )
        tsx.save(compressor.pack(), path)
        model = tsx.load(dense_model(name), path)
    nbytes = sum(p.nbytes for p in model.parameters()) if rules is None else path.stat().st_size
    test = windows(tokenizer, options.test, TEST_WINDOWS)
    kl = divergence(dense_model(name), model, test)
    return {"perplexity": perplexity(model, test), "kl": kl, "megabytes": nbytes / 1e6}


@torch.inference_mode()
def measure_speed(dense, model):
    """Return the speed-ups over `dense` on a whole prompt and on one token, timed alternately."""
    speeds = {}
    for task, length in (("reading", PROMPT_TOKENS), ("writing", 1)):
        ids = torch.randint(dense.config.vocab_size, (1, length))
        calls = [lambda m=m, ids=ids: m(ids, logits_to_keep=1) for m in (dense, model)]
        rounds = [[seconds_of(call) for call in calls] for _ in range(ROUNDS + 1)][1:]
        speeds[task] = statistics.median(theirs / ours for theirs, ours in rounds)
    return speeds


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--test", type=Path)
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "language-models")
    parser.add_argument("-k", default="", help="only the models and settings that match this")
    parser.add_argument("--write-docs", action="store_true")
    options = parser.parse_args()
    if options.measure == "quality" and not (options.calibration and options.test):
        parser.error("quality needs --calibration and --test")

    options.folder.mkdir(parents=True, exist_ok=True)
    results = {name: {} for name in MODELS}
    for name in MODELS:
        dense = dense_model(name) if options.measure == "speed" else None
        for setting, rules in SETTINGS.items():
            path = file_of(options.folder, name, setting)
            record, is_chosen = path.with_suffix(".json"), re.search(options.k, f"{name} {setting}")
            row = json.loads(record.read_text()) if record.exists() else {}
            if is_chosen and not row and dense is None:
                row = measure_quality(name, setting, options)
                record.write_text(json.dumps(row))
                print(name, setting, row, flush=True)
            elif is_chosen and row and dense is not None and rules is not None:
                row |= measure_speed(dense, tsx.load(dense_model(name), path))
                record.write_text(json.dumps(row))
            if row:
                results[name][setting] = row
    quality_tables.publish(results, ROOT / "docs" if options.write_docs else None)


if __name__ == "__main__":
    main()
