"""Fine-tunes a language model with LoRA on a packed base, and on the dense one for comparison.

    python examples/lora_on_packed.py HuggingFaceTB/SmolLM2-135M-Instruct --text TEXT --out tuned/

It writes the 4-bit base to tuned/base and its adapter to tuned/adapter. Each base is trained in a
process of its own, so that the peak of its memory can be measured.
"""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers  # lets transformers save and load packed models

TOKENS, HELD_OUT_WINDOWS = 128, 4
RULES = [
    tsx.Quantize(r"\.(layers|h)\.\d+\.", 4, group_size=32, symmetric=False),
    tsx.Quantize("embed_tokens|wte|lm_head", 8),
]


def peak_megabytes() -> float:
    """Return the most memory that this process has held. It needs Linux."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def fine_tune(base: str, windows: torch.Tensor, adapter: Path | None) -> str:
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    weights = tsx.report(model).nbytes / 1e6
    model.gradient_checkpointing_enable()
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    held_out = windows[:HELD_OUT_WINDOWS].split(1)

    @torch.no_grad()
    def loss() -> float:
        return sum(float(model.eval()(ids, labels=ids).loss) for ids in held_out) / len(held_out)

    before, optimizer = loss(), torch.optim.AdamW(model.parameters(), 3e-4)
    for ids in windows[HELD_OUT_WINDOWS:].split(1):
        model.train()(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    result = f"weights {weights:,.0f} MB, peak {peak_megabytes():,.0f} MB"
    if adapter is not None:
        model.save_pretrained(adapter)
    return f"{result}, held-out loss {before:.3f} -> {loss():.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file to train on")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    needed = (HELD_OUT_WINDOWS + options.steps) * TOKENS
    with options.text.open(encoding="utf-8-sig") as file:
        text = file.read(20 * needed)
    ids = AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"]
    if len(ids) < needed:
        parser.error(
            f"{options.text} has {len(ids)} tokens, and {needed} are needed; lower --steps"
        )
    windows = torch.tensor(ids[:needed]).view(-1, TOKENS)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tsx.compress(model, RULES).pack().save_pretrained(options.out / "base")
    runs = {
        "Dense": (options.model, None),
        "Packed": (options.out / "base", options.out / "adapter"),
    }
    for name, (base, adapter) in runs.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(f"{name}: {process.submit(fine_tune, str(base), windows, adapter).result()}")


if __name__ == "__main__":
    main()
