"""Attaches a compressor to a trainer's run, and detaches it, for any training library."""

from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import nn

from ..compressor import Compressor
from ..distillation import Distillation, LossWatch
from ..distributed import count_nonzero
from ..model.modules import unwrap
from ..model.ties import find_ties
from ..nn import SparseLayer
from ..utils.errors import warn


class TrainingRun:
    """The part of a `CompressionCallback` that does not depend on the library."""

    def __init__(self, compressor: Compressor, distillation: Distillation | None) -> None:
        if not isinstance(compressor, Compressor):
            raise TypeError(
                f"CompressionCallback takes what compress() returns, found "
                f"{type(compressor).__name__}."
            )
        if not isinstance(distillation, Distillation | None):
            raise TypeError(
                f"distillation must be a Distillation, found {type(distillation).__name__}; pass "
                "Distillation(model, teacher)."
            )
        self.compressor, self.distillation = compressor, distillation
        self._own_total = compressor.total_steps  # the user's, since no checkpoint is loaded yet
        self._hooks = ExitStack()
        self._loss_watch: LossWatch | None = None

    def check_model(self, model: nn.Module) -> None:
        parts = {"compressor's model": self.compressor.model}
        parts |= {"student": self.distillation.student} if self.distillation else {}
        for role, part in parts.items():
            if unwrap(part) not in model.modules():
                raise ValueError(
                    f"CompressionCallback: the {role} is not the model that this trainer trains, "
                    "or a part of it; give both the same object, not a copy or a model_init."
                )

    def begin(self, optimizer: Any, finished_steps: int, total_steps: int | None) -> None:
        """Attach the hooks. Pass the trainer's step counts, after it has loaded any checkpoint."""
        self.end()
        total = self._agreed_total(finished_steps, total_steps)
        with ExitStack() as hooks:
            hooks.callback(self.compressor.attach(optimizer, total_steps=total).remove)
            if self.distillation is not None:
                _move_teacher(self.distillation)
                hooks.enter_context(self.distillation.attach())
                self._loss_watch = LossWatch(self.distillation)
                hooks.callback(self._loss_watch.remove)
            self._hooks = hooks.pop_all()

    def before_step(self) -> None:
        watch, self._loss_watch = self._loss_watch, None
        if watch is None:
            return
        watch.remove()
        if not watch.is_used:
            warn(
                "CompressionCallback: the first step did not train on the student's output.loss, "
                "so nothing is distilled; drop any loss function or label smoothing of your own, "
                "and make the student the module that the training step calls."
            )

    def end(self) -> None:
        self._loss_watch = None
        self._hooks.close()

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        """Return the `sparsity` of pruned weights, and the mean `bits` of quantized ones."""
        ties = find_ties(self.compressor.model)
        layers = [cast(SparseLayer, tie.layers[0]) for tie in ties if tie.is_training]
        masked_layers = [m for m in layers if m.prunings() or m.input_pruning is not None]
        counts = [(count_nonzero(layer.mask), layer.weight.numel()) for layer in masked_layers]
        kept, masked = sum(kept for kept, _ in counts), sum(size for _, size in counts)
        quantized = [layer for layer in layers if layer.quantization is not None] or layers
        bits = sum((m.current_bits or 8 * m.weight.itemsize) * m.weight.numel() for m in quantized)
        return {
            "sparsity": (masked - kept) / max(masked, 1),
            "bits": bits / max(sum(layer.weight.numel() for layer in quantized), 1),
        }

    def _agreed_total(self, finished: int, total: int | None) -> int | None:
        saved, own = self.compressor.total_steps, self._own_total
        if own is not None:
            if total is not None and total < own:
                warn(
                    f"CompressionCallback: the schedules are set for {own} steps, and this run "
                    f"ends after {total}; leave total_steps out of compress() to use its length."
                )
            return own
        if total is not None and saved is None and finished:
            raise ValueError(
                f"CompressionCallback: the run resumes at step {finished}, from a checkpoint with "
                "no compression in it; start a new run from its weights, or compress over the "
                f"steps that are left with compress(..., total_steps={max(total - finished, 1)})."
            )
        if total is not None and saved not in (None, total):
            raise ValueError(
                f"CompressionCallback: this run has {total} steps and the one being resumed had "
                f"{saved}, so its schedules would shift; keep them with "
                f"compress(..., total_steps={saved})."
            )
        return total


def _move_teacher(distillation: Distillation) -> None:
    """Move a teacher that is on the CPU to the student's device, which no trainer does."""
    teacher, student = distillation.teacher, distillation.student
    if all(tensor.is_cpu for tensor in teacher.parameters()):
        teacher.to(next(student.parameters()).device)
