"""Measures the size, speed and fidelity of a compressed model beside its original."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ..comparison import Comparison
from ..comparison.comparing import compare_outputs, nbytes_of
from ..comparison.metrics import Mean
from ..comparison.result import ratio
from ..comparison.timing import seconds_in_turns
from ..formats import dtype_name
from ..model.batches import call_with_batch
from ..recommendation.roles import is_causal_lm
from ..reporting import Report, report
from ..reporting.records import uncompressed_nbytes
from ..reporting.table import Table
from ..utils.errors import warn
from ..utils.paging import is_paging, resident
from ..utils.progress import tracked, working
from .data.inputs import OWN_SAMPLES, Inputs
from .data.text import Batch

Figures = dict[str, Any]

_PROMPT_TOKENS, _NEW_TOKENS = 4, 12

# For each JSON key: the row heading, the number format, and the words for a fall and for a rise.
_ROWS = {
    "file_nbytes": ("bytes on disk", ",", "smaller", "larger"),
    "nbytes": ("bytes in memory", ",", "smaller", "larger"),
    "uncompressed_nbytes": ("of which left dense", ",", "", ""),
    "pruned_layers_sparsity": ("sparsity of the pruned layers", ".1%", "", ""),
    "sparsity": ("sparsity of the whole model", ".1%", "", ""),
    "token_ms": ("ms to generate a token", ",.1f", "faster", "slower"),
    "forward_ms": ("ms for a forward pass", ",.1f", "faster", "slower"),
    "perplexity": ("perplexity", ",.2f", "lower", "higher"),
}


@dataclass
class Measurements:
    """Those figures that apply to the two models."""

    before: Figures
    after: Figures
    report: Report  # of the compressed model
    dtype: torch.dtype
    device: torch.device
    is_language_model: bool
    comparison: Comparison | None = None  # None if the models could not be run
    measured_on: str = ""
    is_made_up: bool = False  # whether that is not the user's data
    shape: tuple[int, ...] | None = None  # of the timed batch

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity, so a figure that is not finite is null."""
        data = {} if self.comparison is None else asdict(self.comparison)
        data = {"fidelity": None, **data, "measured_on": self.measured_on or None}
        data |= {
            "is_made_up": self.is_made_up,
            "shape": self.shape,
            "dtype": dtype_name(self.dtype),
        }
        return _finite(data) | {"before": _finite(self.before), "after": _finite(self.after)}

    def table(self, last_notes: Sequence[str] = ()) -> Table:
        rows, notes = [], []
        for key, (heading, style, fallen, risen) in _ROWS.items():
            old, new = self.before.get(key), self.after.get(key)
            if (old or new) and (key != "sparsity" or "pruned_layers_sparsity" in self.after):
                cells = ["-" if figure is None else format(figure, style) for figure in (old, new)]
                rows.append([heading, *cells, ratio(old, new, fallen, risen) if fallen else ""])
        if self.comparison is not None:
            rows += self.comparison.fidelity_rows()
            notes.append(f"{self.comparison.summary()},")
            advice = "; your data may differ" if self.is_made_up else ""
            notes.append(f"  measured on {self.measured_on}{advice}.")
        if "pruned_layers_sparsity" in self.after:
            notes.append("The whole model's sparsity also counts the layers that are not pruned.")
        if self.shape is not None:
            threads = torch.get_num_threads()
            on_cpu = f"{threads} CPU thread{'s' * (threads > 1)}"
            notes.append(
                f"Timed in {dtype_name(self.dtype)} on "
                f"{on_cpu if self.device.type == 'cpu' else self.device}, with a batch of "
                f"{'x'.join(map(str, self.shape))}."
            )
            if "forward_ms" not in self.before:
                notes.append("The original was not timed, as it was never in memory whole.")
        return Table(
            ["", "before", "after", "change"], rows, ["before", "after"], [*notes, *last_notes]
        )


@torch.no_grad()
def measure(
    inputs: Inputs,
    packed: Any,
    held_out: Sequence[Batch],
    description: str,
    shape: Sequence[int] | None,
    *,
    is_timed: bool = True,
) -> Measurements:
    """Measure `inputs.model` and `packed`. With no batches held out, some are made up."""
    original, layers = inputs.model, report(packed)
    before: Figures = {"nbytes": nbytes_of(original), "sparsity": 0.0}
    after: Figures = {"nbytes": layers.nbytes, "sparsity": layers.sparsity}
    before["uncompressed_nbytes"] = before["nbytes"]
    after["uncompressed_nbytes"] = uncompressed_nbytes(layers)
    if pruned := tuple(layer for layer in layers.layers if layer.sparsity):
        after["pruned_layers_sparsity"] = replace(layers, layers=pruned).sparsity
    found = Measurements(before, after, layers, packed.dtype, packed.device, is_causal_lm(original))
    found.is_made_up = not held_out or description == OWN_SAMPLES
    try:
        if is_timed:
            with working("Timing"):
                _add_speed_(found, original, packed, inputs.of_shape(shape))
    except Exception as error:  # a model that needs other inputs can raise anything
        warn(f"the models could not be timed: {error}")
    try:
        if not held_out:
            with working("Making up inputs"):
                # A paged model reads all its files for each token that it writes: take the smaller.
                held_out, description = inputs.made_up(packed if is_paging() else original)
        _add_fidelity_(found, original, packed, held_out)
        found.measured_on = description
    except Exception as error:
        if not found.is_made_up:
            raise
        warn(
            f"what was lost could not be measured, as the model does not run on made-up input "
            f"({error}); check it with torchsparse_ext.compare before you rely on it."
        )
    return found


def _add_speed_(found: Measurements, original: Any, packed: Any, batch: Batch) -> None:
    """Time one forward pass and, if the model writes text, one generated token."""
    models = [(packed, found.after), *[(original, found.before)] * (not is_paging())]

    def add_(key: str, call: Callable[[Any], Any], count: int = 1) -> None:
        with resident():
            times = seconds_in_turns([partial(call, model) for model, _ in models])
        for (_, figures), seconds in zip(models, times, strict=True):
            figures[key] = 1e3 * seconds / count

    add_("forward_ms", lambda model: call_with_batch(model, batch))
    found.shape = tuple(batch[original.main_input_name].shape)
    if original.main_input_name == "input_ids" and original.can_generate():
        prompt = batch["input_ids"][:, :_PROMPT_TOKENS].to(found.device)
        options = {"do_sample": False, "num_beams": 1, "attention_mask": torch.ones_like(prompt)}
        options |= {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        add_("token_ms", lambda model: model.generate(prompt, **options), _NEW_TOKENS)


def _add_fidelity_(
    found: Measurements, original: Any, packed: Any, batches: Sequence[Batch]
) -> None:
    surprises = {original: Mean(), packed: Mean()}

    def forward(model: Any, batch: Batch) -> Any:
        output = call_with_batch(model, batch)
        if found.is_language_model and not found.is_made_up:
            logits, labels = output.logits[0, :-1], batch["input_ids"][0, 1:].to(found.device)
            for rows, tokens in zip(logits.split(16), labels.split(16), strict=True):
                surprises[model].add_(F.cross_entropy(rows.float(), tokens, reduction="none"))
        return output

    comparison = compare_outputs(original, packed, tracked("Comparing", batches), forward)
    before, after = found.before.get("forward_ms"), found.after.get("forward_ms")
    found.comparison = replace(comparison, speedup=before and after and before / after)
    for model, figures in ((original, found.before), (packed, found.after)):
        if surprises[model].count:
            figures["perplexity"] = float(torch.tensor(surprises[model].value).exp())


def _finite(figures: Figures) -> Figures:
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in figures.items()
    }
