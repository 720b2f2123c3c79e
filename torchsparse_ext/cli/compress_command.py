"""The `compress` command: load a pretrained model, compress it, save it and measure it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..compressor import Compressor, compress
from ..formats import DTYPES
from ..pruning import Pruning
from ..reporting import report
from ..reporting.table import Table
from ..rules import LayerRule, Rule
from ..rules.recipe import read_recipe
from ..utils.errors import located, warn
from ..utils.text import read_text
from .calibration_text import Batch, Passages, cut_passages
from .flag_rules import Flags
from .hf_model import Pretrained, quiet_transformers, weights_nbytes
from .measurements import Figures, comparison_table, measure
from .output_folder import staged
from .progress import working


@dataclass(frozen=True)
class Compression:
    """One run of the command. Its arguments are checked before the model is loaded, if possible."""

    source: str
    out: Path
    flags: Flags
    recipe: Path | None
    calibration: Path | None
    samples: int
    length: int
    dtype: str
    device: str
    overwrite: bool

    def run(self) -> tuple[dict[str, Any], Table]:
        """Do the work, and return the results as JSON data and as a table."""
        rules, text, device = self._read_recipe(), self._read_text(), self._checked_device()
        with staged(self.out, self.source, self.overwrite) as staging, quiet_transformers():
            after, held_out = self._compress_into(staging, rules, text, device)
            # The original is reloaded and measured last, so that a wrong rule fails early.
            original = Pretrained.load(self.source, DTYPES[self.dtype])
            before = measure(model := original.model.to(device), held_out, "dense")
            before["file_nbytes"] = original.file_nbytes

        threads = torch.get_num_threads()
        where = f"{threads} CPU thread{'s' * (threads > 1)}" if device.type == "cpu" else device
        notes = [
            f"Both ran in {self.dtype} on {where}. To load the result:",
            "  import transformers, torchsparse_ext.integrations.transformers",
            f"  model = transformers.{type(model).__name__}.from_pretrained({str(self.out)!r})",
        ]
        data = {"model": self.source, "out": str(self.out), "dtype": self.dtype}
        return data | {"before": before, "after": after}, comparison_table(before, after, notes)

    def _compress_into(
        self, folder: Path, rules: list[Rule] | None, text: str, device: torch.device
    ) -> tuple[Figures, list[Batch]]:
        """Save the packed model. Return its measurements, and the held-out batches they used."""
        pretrained = Pretrained.load(self.source, DTYPES[self.dtype])
        model, passages = pretrained.model.to(device), Passages([], [])
        if text:
            with located(str(self.calibration)):
                passages = cut_passages(
                    text, pretrained.tokenizer, model, self.samples, self.length
                )
        with working("Applying the rules"):
            compressor = compress(model, rules or self.flags.rules(model, bool(text)))
        with located(str(self.recipe)):
            _check_one_shot(compressor, has_text=bool(text))
        _warn_of_skipped(model)
        if compressor.needs_calibration:
            compressor.calibrate(passages.calibration)
        with working("Packing"):
            compressor.pack()
        pretrained.save(folder)
        figures = measure(model, passages.held_out, "packed")
        return figures | {"file_nbytes": weights_nbytes(folder)}, passages.held_out

    def _read_recipe(self) -> list[Rule] | None:
        if self.recipe is None:
            return None
        if given := self.flags.given:
            raise ValueError(f"{given[0]} and --recipe cannot be used together; give one of them.")
        rules = read_recipe(self.recipe)
        for rule in (rule for rule in rules if isinstance(rule, LayerRule)):
            if rule.timeline(None).end or getattr(rule, "blend", 0):
                raise ValueError(
                    f"{self.recipe}: {rule} takes training steps to reach its target, and this "
                    "command does not train; remove its schedule, or use the recipe in Python."
                )
        return rules

    def _read_text(self) -> str:
        if self.calibration is None:
            return ""
        with located(str(self.calibration)):
            if not (text := read_text(self.calibration)).strip():
                raise ValueError("it is empty; give a few pages of text like the model's input")
        return text

    def _checked_device(self) -> torch.device:
        try:
            (probe := torch.zeros(1, device=self.device.lower())).item()
        except (RuntimeError, AssertionError, ImportError):
            raise ValueError(f"--device: torch cannot compute on {self.device!r} here.") from None
        return probe.device


def _check_one_shot(compressor: Compressor, has_text: bool) -> None:
    """Raise if the rules need training, or need calibration text that was not given."""
    if compressor.needs_calibration and not has_text:
        raise ValueError("its rules need calibration data; add --calibration TEXT")
    for module in compressor.model.modules():
        if isinstance(module, Pruning) and not module.criterion.has_learned(module):
            raise ValueError(
                f"the criterion '{module.criterion.name}' learns in training, and this command "
                "does not train; use refit, sparsegpt, wanda or magnitude"
            )


def _warn_of_skipped(model: nn.Module) -> None:
    """Warn if 1% or more of the weights cannot be compressed, which the totals would hide."""
    layers = report(model).layers
    skipped = [layer for layer in layers if (layer.note or "").startswith("skipped")]
    share = sum(layer.weights for layer in skipped) / sum(layer.weights for layer in layers)
    if share >= 0.01:
        largest = max(skipped, key=lambda layer: layer.weights)
        warn(
            f"{share:.0%} of the weights stay dense; the largest, {largest.name}, is "
            f"{largest.note}."
        )
