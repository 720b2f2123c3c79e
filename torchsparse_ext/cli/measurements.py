"""Measures the size, speed and perplexity of a model, for the before-and-after table."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ..model.batches import first_tensor
from ..reporting import report
from ..reporting.records import uncompressed_nbytes
from ..reporting.table import Table
from ..utils.errors import warn
from ..utils.progress import tracked
from .calibration_text import Batch, as_batch
from .terminal import working

Figures = dict[str, float | None]

_PROMPT_TOKENS, _NEW_TOKENS, _READ_TOKENS = 4, 12, 128
_SECONDS, _MAX_ROUNDS = 2.0, 5

# For each JSON key: the row heading, the number format, and the words for a fall and for a rise.
_ROWS = {
    "file_nbytes": ("bytes on disk", ",", "smaller", "larger"),
    "nbytes": ("bytes in memory", ",", "smaller", "larger"),
    "uncompressed_nbytes": ("of which left dense", ",", "", ""),
    "pruned_layers_sparsity": ("sparsity of the pruned layers", ".1%", "", ""),
    "sparsity": ("sparsity of the whole model", ".1%", "", ""),
    "token_ms": ("ms to generate a token", ",.1f", "faster", "slower"),
    "forward_ms": ("ms for a forward pass", ",.1f", "faster", "slower"),
    "perplexity": ("perplexity on held-out text", ",.2f", "lower", "higher"),
}


@torch.no_grad()
def measure(model: Any, held_out: Sequence[Batch], label: str) -> Figures:
    """Return the figures that apply to this model, under their JSON keys."""
    with working(f"Timing the {label} model"):
        found = report(model)
        figures: Figures = {"nbytes": found.nbytes, "sparsity": found.sparsity}
        figures["uncompressed_nbytes"] = uncompressed_nbytes(found)
        if pruned := tuple(layer for layer in found.layers if layer.sparsity):
            figures["pruned_layers_sparsity"] = replace(found, layers=pruned).sparsity
        try:
            figures |= _speed(model)
        except Exception as error:  # a model that needs other inputs can raise anything
            warn(f"the {label} model could not be timed on tokens: {error}")
    if held_out and model.can_generate() and not model.config.is_encoder_decoder:
        figures["perplexity"] = _perplexity(model, held_out, label)
    return figures


def comparison_table(before: Figures, after: Figures, notes: Sequence[str]) -> Table:
    rows = []
    for key, (heading, style, fallen, risen) in _ROWS.items():
        if key in before or key in after:
            old, new, change = before.get(key), after.get(key), ""
            if old and new and fallen:
                change = f"{max(old / new, new / old):.2f}x {fallen if new < old else risen}"
            cells = ["-" if figure is None else format(figure, style) for figure in (old, new)]
            rows.append([heading, *cells, change])
    if "pruned_layers_sparsity" in after:
        notes = ["The whole model's sparsity also counts the layers that are not pruned.", *notes]
    return Table(["", "before", "after", "change"], rows, ["before", "after"], notes)


def _speed(model: Any) -> Figures:
    """Time one forward pass and, if the model can generate, one generated token."""
    if model.main_input_name != "input_ids":
        return {}
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    tokens = min(_READ_TOKENS, positions // 2) if positions > 1 else _READ_TOKENS
    vocabulary = model.config.get_text_config().vocab_size
    ids = (torch.arange(tokens, device=model.device)[None] + vocabulary // 2) % vocabulary
    batch = as_batch(model, ids)
    figures: Figures = {"forward_ms": _milliseconds(lambda: first_tensor(model(**batch)))}
    if model.can_generate():
        count = min(_NEW_TOKENS, tokens)
        greedy = partial(model.generate, ids[:, :_PROMPT_TOKENS], do_sample=False, num_beams=1)
        generate = partial(greedy, min_new_tokens=count, max_new_tokens=count)
        figures["token_ms"] = _milliseconds(generate) / count
    return figures


def _milliseconds(call: Callable[[], Any]) -> float:
    """Return the median time of `call`, after one warm-up call."""
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) <= _MAX_ROUNDS and sum(seconds[1:]) < _SECONDS):
        start = time.perf_counter()
        call().flatten()[0].item()  # item() waits for the GPU
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds[1:])


def _perplexity(model: Any, batches: Sequence[Batch], label: str) -> float | None:
    """Return the perplexity, or None if it is not finite, which JSON cannot represent."""
    losses = []
    for batch in tracked(f"Scoring the {label} model", batches):
        logits, labels = model(**batch).logits[0, :-1], batch["input_ids"][0, 1:]
        losses.append(F.cross_entropy(logits.float(), labels, reduction="none"))
    perplexity = float(torch.cat(losses).mean().exp())
    return perplexity if math.isfinite(perplexity) else None
