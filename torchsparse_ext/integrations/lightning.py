"""Scheduled compression in Lightning's `Trainer`."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from .._old_paths import set_renamed_state
from ..compressor import Compressor
from ..compressor.attachment import add_scores
from ..distillation import Distillation
from ._internals import lightning_logs_now
from ._training_run import TrainingRun

__all__ = ["CompressionCallback"]


class CompressionCallback(Callback):
    """Advances `compressor` with each optimizer step, and logs `sparsity` and `bits`.

    `total_steps` is the trainer's, unless `compress` was given one. With `distillation`, its loss
    replaces the `loss` in the student's output in training. Call `pack()` or `finalize()` yourself
    after `fit()`.
    """

    __setstate__ = set_renamed_state

    def __init__(self, compressor: Compressor, *, distillation: Distillation | None = None) -> None:
        self._run = TrainingRun(compressor, distillation)
        self._optimizer: Optimizer | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Add the trainable scores to the optimizer, before a checkpoint restores its state."""
        self._run.check_model(pl_module)
        self._optimizer = self._find_optimizer(trainer)
        add_scores(self._optimizer, self._run.compressor._scores())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = trainer.estimated_stepping_batches  # -1 or infinite if the run has no known end
        known = int(total) if 0 < total < math.inf else None
        self._run.begin(self._optimizer, trainer.global_step, known)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if optimizer is self._optimizer:
            self._run.before_step()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        is_last = trainer.is_last_batch or trainer.global_step == trainer.max_steps
        if is_last or lightning_logs_now(trainer):  # counting the masks is too slow for every step
            pl_module.log_dict(self._run.metrics(), batch_size=1)

    def on_train_end(self, *_: Any) -> None:
        self._run.end()

    def on_exception(self, *_: Any) -> None:
        self._run.end()

    def _find_optimizer(self, trainer: Trainer) -> Optimizer:
        """Return the first optimizer that trains the compressor's model."""
        own = set(map(id, self._run.compressor.model.parameters()))
        for optimizer in trainer.optimizers:
            if any(id(p) in own for group in optimizer.param_groups for p in group["params"]):
                return optimizer
        raise ValueError(
            "CompressionCallback: no optimizer trains the compressor's model; return one that does "
            "from configure_optimizers()."
        )
