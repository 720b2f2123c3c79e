"""What users do with a whole model on a GPU: generate, calibrate, and train with `Trainer`.

The model has the shape of Llama 3.2 1B, in bfloat16 with random weights. A dry run makes it tiny.
"""

import copy
import math
import statistics
import time
from itertools import pairwise

import pytest
import torch
import transformers
from torch import nn

import torchsparse_ext as tsx
from torchsparse_ext.integrations.transformers import CompressionCallback

from ..harness import plural, within
from ..tables import milliseconds, times
from .timing import DEVICE, HAS_GPU

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
HEADS = ("num_attention_heads", "num_key_value_heads")
SHAPE = (128_256, 2048, 8192, 16, 32, 8) if HAS_GPU else (64, 32, 64, 1, 2, 1)
NEW_TOKENS, TOKENS, STEPS = (64, 512, 12) if HAS_GPU else (3, 40, 4)
BLOCKS = "layers"

pytestmark = pytest.mark.usefixtures("size")


def llama():
    torch.manual_seed(0)
    sizes = dict(zip((*SIZES, *HEADS), SHAPE, strict=True))
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, pad_token_id=0)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def random_ids(*shape):
    return torch.randint(3, SHAPE[0], shape)


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_memory():
    """Return the most that the first GPU has held since the last call."""
    if DEVICE != "cuda":
        return ""
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return f"{peak / 2**30:.1f} GB"


def generator(model, prompt, compiled):
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    if compiled:  # by default with CUDA graphs, which a dry run has no compiler or device for
        dry = {} if HAS_GPU else {"backend": "aot_eager", "mode": None}
        settings = transformers.CompileConfig(fullgraph=True, **dry)
        options |= {"cache_implementation": "static", "compile_config": settings}

    def generate():
        output = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        return output.sequences[:, prompt.shape[1] :].cpu(), output.logits

    for _ in range(2 * compiled):  # to compile, and then to record the graphs
        generate()
    return generate


def same_logits(name, ours, theirs):
    """Compare every step up to the first different token, which rounding may well bring about."""
    steps = 1 + int((ours[0] == theirs[0]).all(0).cumprod(0).sum())
    within(2**-4)(name, torch.stack(ours[1][:steps]), torch.stack(theirs[1][:steps]))


@pytest.mark.parametrize(("mode", "target"), [("eager", "1x"), ("compiled", "1.8x")], ids=str)
def bench_generate(compare, mode, target):
    packed = tsx.compress(llama(), [tsx.Quantize(nn.Linear, 4)]).pack()
    dense, prompt = tsx.unpack(copy.deepcopy(packed)), random_ids(1, 16).to(DEVICE)
    ours, theirs = (generator(model, prompt, mode == "compiled") for model in (packed, dense))
    row = f"int4, {mode}, {plural(NEW_TOKENS, 'token')}"
    peers, facts = {"bfloat16": theirs}, {"Target": target}
    compare("GPU generation", row, ours, peers, check=same_logits, facts=facts, seconds=5)


CALIBRATED = {
    "wanda": tsx.Prune(BLOCKS, criterion="wanda", pattern="2:4"),
    "gptq": tsx.Quantize(BLOCKS, 4, rounding="gptq"),
    "refit": tsx.Quantize(BLOCKS, 4, rounding="refit"),
}
WITHOUT_DATA = {"wanda": tsx.Prune(BLOCKS, pattern="2:4"), None: tsx.Quantize(BLOCKS, 4)}


@pytest.mark.parametrize("method", CALIBRATED)
def bench_calibrate(record, method):
    batches = [{"input_ids": random_ids(2, TOKENS)} for _ in range(9 if HAS_GPU else 1)]
    ids = batches[0]["input_ids"].to(DEVICE)

    @torch.no_grad()
    def error_of(model):
        expected = llama().model(ids).last_hidden_state.float()
        return float((model.model(ids).last_hidden_state - expected).norm() / expected.norm())

    def facts():
        compressor = tsx.compress(llama(), [CALIBRATED[method]])
        start, _ = now(), peak_memory()
        compressor.calibrate(batches)
        seconds, memory = now() - start, peak_memory()
        plain = tsx.compress(llama(), [WITHOUT_DATA.get(method, WITHOUT_DATA[None])])
        ratio = error_of(compressor.pack()) / error_of(plain.pack())
        assert ratio < 1.2, f"the error is {ratio:.2f} times that without calibration"
        return {"Time": f"{seconds:.0f} s", "Memory": memory, "Error over no data's": times(ratio)}

    record("GPU calibration", f"{method}, {plural(2 * TOKENS * len(batches), 'token')}", facts)


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *args, **kwargs):
        self.ends.append(now())


def step_seconds(rules, folder):
    """Return the median time of a step in the second half of a run, once the schedule is over."""
    model, clock = llama(), Clock()
    compressor = rules and tsx.compress(model, rules)
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, max_steps=STEPS, learning_rate=1e-5,
        save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    data = [{"input_ids": ids, "labels": ids} for ids in random_ids(16, TOKENS)]
    callbacks = [clock, CompressionCallback(compressor)] if compressor else [clock]
    run = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks).train()
    assert run.training_loss < 2 * math.log(SHAPE[0])
    if compressor:
        layer = compressor.pack().model.layers[0].mlp.up_proj
        assert float((layer.weight == 0).float().mean()) >= 0.5
    return statistics.median(b - a for a, b in pairwise(clock.ends[STEPS // 2 :]))


@pytest.mark.parametrize("bits", [None, 4], ids=["pruned", "int4"])
def bench_trainer(record, tmp_path, bits):
    rules = [tsx.Prune(BLOCKS, 0.5, schedule=tsx.Schedule(end=0.5, every=2))]
    rules += [tsx.Quantize(BLOCKS, bits)] if bits else []

    def facts():
        dense, _ = step_seconds(None, tmp_path), peak_memory()
        ours = step_seconds(rules, tmp_path)
        return {
            "A step": milliseconds(ours),
            "Over dense": times(dense / ours),
            "Memory": peak_memory(),
        }

    record("GPU training", "50% pruned" + (f", int{bits}" if bits else ""), facts)
