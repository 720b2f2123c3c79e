"""Compresses a Hugging Face text classifier with recipes/encoder.yaml, and evaluates the result.

    python examples/text_classifier.py MODEL --train train.tsv --dev dev.tsv --out packed/
    python examples/text_classifier.py packed/ --dev dev.tsv

MODEL is a name on the Hugging Face Hub, or a folder. Data files are tab-separated, with one example
per row and the columns `sentence` and `label` (a class number).

The first command rounds the blocks' inputs to 8 bits, prunes by refit, distils from the dense
model, quantizes the weights to 4 bits and packs. With `--steps 0` it only prunes and packs. It ends
by running the second command in a new process, which reloads the packed model and evaluates it.
"""

import argparse
import copy
import csv
import io
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import yaml
from rich.progress import track
from torch.optim.lr_scheduler import LambdaLR
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers  # lets transformers save and load packed models

RECIPE = Path(__file__).parent.parent / "recipes" / "encoder.yaml"
CALIBRATION_SENTENCES, BATCH_SIZE = 512, 32

Batch = dict[str, torch.Tensor]
Examples = list[tuple[str, int]]


def read_examples(path: Path, classes: int) -> Examples:
    labels, examples = {str(label): label for label in range(classes)}, []
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        sys.exit(f"{path}: cannot be read as UTF-8 or UTF-16 text ({error}).")
    reader = csv.reader(io.StringIO(text, newline=""), csv.excel_tab, strict=True)
    try:
        header = [name.strip().lower() for name in next(reader, [])]
        if not {"sentence", "label"} <= set(header):
            sys.exit(f"{path}, line 1: needs 'sentence' and 'label' between tabs, found {header}.")
        for cells in ([cell.strip() for cell in line] for line in reader):
            row = dict(zip(header, cells, strict=False))
            if row.get("sentence") and row.get("label") in labels and not any(cells[len(header) :]):
                examples.append((row["sentence"], labels[row["label"]]))
            elif any(cells):
                needed = f"a sentence and a label from 0 to {classes - 1}"
                sys.exit(f"{path}, line {reader.line_num}: needs {needed}, found {cells}.")
    except csv.Error as error:
        remedy = 'write a cell that begins with a quote as a spreadsheet does: """Jaws"" bites"'
        sys.exit(f"{path}, line {reader.line_num}: {error}; {remedy}.")
    return examples or sys.exit(f"{path}: has no rows below its header.")


def batches_of(tokenizer: Any, examples: Examples) -> list[Batch]:
    """Batch sentences of similar length together, to minimize padding."""
    examples, batches = sorted(examples, key=lambda e: len(tokenizer.tokenize(e[0]))), []
    for start in range(0, len(examples), BATCH_SIZE):
        sentences, labels = zip(*examples[start : start + BATCH_SIZE], strict=True)
        inputs = tokenizer(list(sentences), padding=True, truncation=True, return_tensors="pt")
        batches.append({**inputs, "labels": torch.tensor(labels)})
    return batches


def fragment_of(sentence: str) -> str:
    """Return a random run of a quarter to three quarters of the words."""
    words = sentence.split()
    count = max(1, round(len(words) * random.uniform(0.25, 0.75)))
    start = random.randint(0, max(0, len(words) - count))
    return " ".join(words[start : start + count])


def epochs_of(tokenizer: Any, examples: Examples) -> Iterator[Batch]:
    """Yield batches for distillation, in which half the sentences are spliced from two.

    The teacher is sure of the sentences that it was trained on. Spliced ones show the student what
    it does in doubtful cases. Their labels are meaningless, and the loss does not use them.
    """
    while True:
        epoch = random.sample(examples, len(examples))
        epoch[1::2] = [
            (f"{fragment_of(sentence)} {fragment_of(random.choice(examples)[0])}", label)
            for sentence, label in epoch[1::2]
        ]
        batches = batches_of(tokenizer, epoch)
        yield from random.sample(batches, len(batches))


@torch.inference_mode()
def score(name: str, model: Any, batches: list[Batch]) -> torch.Tensor:
    """Print the model's accuracy, and return its predictions."""
    answers = torch.cat([model(**batch).logits.argmax(1) for batch in batches])
    right = int((answers == torch.cat([batch["labels"] for batch in batches])).sum())
    print(f"{name + ':':9} {right} of {len(answers)} right, {right / len(answers):.2%}", flush=True)
    return answers


@torch.inference_mode()
def latency_ms(model: Any) -> float:
    ids, times = torch.randint(model.config.vocab_size, (4, 48)), []
    for _ in range(15):
        start = time.perf_counter()
        model(ids)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def read_rules(options: argparse.Namespace) -> list[dict[str, Any]]:
    rules = yaml.safe_load(RECIPE.read_text(encoding="utf-8"))["rules"]
    pruning = next(rule for rule in rules if rule["type"] == "prune")
    pruning.update(sparsity=options.sparsity, scope=options.scope)
    return rules if options.steps else [pruning]


def distil(compressor: tsx.Compressor, teacher: Any, batches: Iterator[Batch], rate: float) -> None:
    student, steps = compressor.model.eval(), compressor.total_steps  # eval() turns dropout off
    student.get_input_embeddings().requires_grad_(False)
    distillation = tsx.Distillation(student, teacher, temperature=8.0)
    optimizer = torch.optim.AdamW(student.parameters(), rate, fused=True)
    compressor.attach(optimizer)
    rates = LambdaLR(optimizer, lambda step: min(20 * (step + 1) / steps, 1 - step / steps))
    for batch in track(islice(batches, steps), "Distilling", total=steps):
        distillation(**batch).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rates.step()


def compress(options: argparse.Namespace) -> None:
    if options.out is None or options.out.exists():
        sys.exit("--train needs --out, a folder that does not exist yet.")
    random.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    teacher = AutoModelForSequenceClassification.from_pretrained(options.model)
    train, dev = (read_examples(p, teacher.config.num_labels) for p in (options.train, options.dev))
    dense_answers = score("Dense", teacher, batches_of(tokenizer, dev))

    start = time.perf_counter()
    sample = batches_of(tokenizer, random.sample(train, min(len(train), CALIBRATION_SENTENCES)))
    model = copy.deepcopy(teacher)
    compressor = tsx.compress(model, read_rules(options), total_steps=options.steps or None)
    compressor.calibrate(sample)
    if options.steps:
        distil(compressor, teacher, epochs_of(tokenizer, train), options.learning_rate)
        compressor.calibrate(sample)
    compressor.pack().save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)
    print(f"Took {time.perf_counter() - start:.0f} s")
    changed = score("Packed", model, batches_of(tokenizer, dev)) != dense_answers
    print(f"Changed:  {int(changed.sum())} answers", flush=True)
    subprocess.run([sys.executable, __file__, options.out, "--dev", options.dev], check=True)


def evaluate(options: argparse.Namespace) -> None:
    if not Path(options.model).is_dir():
        sys.exit(f"{options.model}: no such folder; make it with --train and --out.")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSequenceClassification.from_pretrained(options.model)
    dev = read_examples(options.dev, model.config.num_labels)
    score("Reloaded", model, batches_of(tokenizer, dev))
    print(tsx.report(model))

    dense = AutoModelForSequenceClassification.from_config(model.config).eval()
    dense_ms, dense_mb = latency_ms(dense), dense.get_memory_footprint() / 1e6
    files = Path(options.model).glob("*.safetensors")
    packed_ms, packed_mb = latency_ms(model), sum(file.stat().st_size for file in files) / 1e6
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
    parser.add_argument("--sparsity", type=float, default=0.9)
    parser.add_argument("--scope", choices=["global", "layer"], default="global")
    parser.add_argument("--steps", type=int, default=640)
    parser.add_argument("--learning-rate", type=float, default=1.5e-4)
    options = parser.parse_args()
    (compress if options.train else evaluate)(options)


if __name__ == "__main__":
    main()
