"""Fine-tunes a Hugging Face text classifier under a recipe, packs it, and reloads it elsewhere.

    python examples/text_classifier.py MODEL --train train.tsv --dev dev.tsv --out packed/
    python examples/text_classifier.py packed/ --dev dev.tsv

MODEL is a hub name or a folder. Data files are tab-separated, with the columns `sentence` and
`label` (a class number). The second form only evaluates; the first ends by running it.
"""

import argparse
import csv
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from rich.progress import track
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import torchsparse_ext as tsx

WEIGHTS = "packed.safetensors"
Examples = list[tuple[str, int]]


def read_examples(path: Path, classes: int) -> Examples:
    labels = {str(label): label for label in range(classes)}
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    except (OSError, UnicodeError) as error:
        sys.exit(f"{path}: cannot be read as UTF-8 text ({error}).")
    if not rows or not {"sentence", "label"} <= rows[0].keys():
        sys.exit(f"{path}: needs a tab-separated header with 'sentence' and 'label', then rows.")
    for number, row in enumerate(rows, start=1):
        if row["label"] not in labels or row["sentence"] is None:
            sys.exit(f"{path}, row {number}: needs a sentence and a label from 0 to {classes - 1}.")
    return [(row["sentence"], labels[row["label"]]) for row in rows]


def encode(tokenizer: Any, examples: Examples) -> dict[str, torch.Tensor]:
    sentences, labels = zip(*examples, strict=True)
    inputs = tokenizer(list(sentences), padding=True, truncation=True, return_tensors="pt")
    return {**inputs, "labels": torch.tensor(labels)}


@torch.inference_mode()
def describe_accuracy(model: Any, tokenizer: Any, examples: Examples) -> str:
    model.eval()
    examples, right = sorted(examples, key=lambda example: len(example[0])), 0
    for start in range(0, len(examples), 32):
        batch = encode(tokenizer, examples[start : start + 32])
        right += int((model(**batch).logits.argmax(1) == batch["labels"]).sum())
    return f"{right} of {len(examples)} right, {right / len(examples):.2%}"


@torch.inference_mode()
def latency_ms(model: Any) -> float:
    ids, times = torch.randint(model.config.vocab_size, (4, 48)), []
    for _ in range(15):
        start = time.perf_counter()
        model(ids)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def fine_tune(options: argparse.Namespace) -> None:
    if options.out is None or options.out.exists():
        sys.exit("--train needs --out, a folder that does not exist yet.")
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSequenceClassification.from_pretrained(options.model)
    train, dev = (read_examples(p, model.config.num_labels) for p in (options.train, options.dev))
    print(f"Dense:    {describe_accuracy(model, tokenizer, dev)}")

    compressor = tsx.compress(model, options.recipe, total_steps=options.steps)
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, fused=True)
    compressor.attach(optimizer)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, options.steps)
    model.train()
    for batch in track(torch.randint(len(train), (options.steps, 32)).tolist(), "Training"):
        model(**encode(tokenizer, [train[i] for i in batch])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
    print(f"Trained:  {describe_accuracy(model, tokenizer, dev)}", flush=True)

    model.config.save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)
    tsx.save(compressor.pack(), options.out / WEIGHTS)
    subprocess.run([sys.executable, __file__, options.out, "--dev", options.dev], check=True)


def evaluate(options: argparse.Namespace) -> None:
    weights = Path(options.model, WEIGHTS)
    if not weights.is_file():
        sys.exit(f"{weights}: not found; make it with --train and --out.")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSequenceClassification.from_config(
        AutoConfig.from_pretrained(options.model)
    )
    dev = read_examples(options.dev, model.config.num_labels)
    dense_ms, dense_mb = latency_ms(model.eval()), model.get_memory_footprint() / 1e6

    tsx.load(model, weights)
    print(f"Reloaded: {describe_accuracy(model, tokenizer, dev)}")
    print(tsx.report(model))
    packed_ms, packed_mb = latency_ms(model), weights.stat().st_size / 1e6
    print(f"File: {dense_mb:.1f} MB dense, {packed_mb:.1f} MB packed, {dense_mb / packed_mb:.1f}x")
    print(f"4 x 48 tokens: {dense_ms:.1f} ms dense, {packed_ms:.1f} ms packed, "
          f"{dense_ms / packed_ms:.1f}x")  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--dev", type=Path, required=True)
    parser.add_argument("--train", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--recipe", type=Path, default=Path(__file__).with_name("bert.yaml"))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    options = parser.parse_args()
    (fine_tune if options.train else evaluate)(options)


if __name__ == "__main__":
    main()
