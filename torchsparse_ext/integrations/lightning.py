"""Scheduled compression in Lightning's `Trainer`."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from ..compressor import Compressor
from ..compressor.attachment import add_parameters
from ..distillation import Distillation
from ._training_run import TrainingRun

__all__ = ["CompressionCallback"]


class CompressionCallback(Callback):
    """Advances `compressor` with each optimizer step, and logs `sparsity` and `bits`.

    `total_steps` is the trainer's, unless `compress` was given one. With `distillation`, that is
    the `loss` of the student's output in training. Finishing is left to you: call `pack()` or
    `finalize()` after `fit()`.
    """

    def __init__(self, compressor: Compressor, *, distillation: Distillation | None = None) -> None:
        self._run = TrainingRun(compressor, distillation)
        self._followed: Optimizer | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The optimizer must have the scores before a checkpoint brings their state."""
        self._run.check_model(pl_module)
        self._followed = self._optimizer(trainer)
        add_parameters(self._followed, self._run.compressor._scores())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = trainer.estimated_stepping_batches  # -1 or infinite if the run has no known end
        known = int(total) if 0 < total < math.inf else None
        self._run.begin(self._followed, trainer.global_step, known)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if optimizer is self._followed:
            self._run.before_step()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if _is_logged(trainer):  # counting every mask is too slow for the other steps
            pl_module.log_dict(self._run.metrics(), batch_size=1)

    def on_train_end(self, *_: Any) -> None:
        self._run.end()

    def on_exception(self, *_: Any) -> None:
        self._run.end()

    def _optimizer(self, trainer: Trainer) -> Optimizer:
        """Of several, the first that trains the compressor's model."""
        own = set(map(id, self._run.compressor.model.parameters()))
        for optimizer in trainer.optimizers:
            if any(id(p) in own for group in optimizer.param_groups for p in group["params"]):
                return optimizer
        raise ValueError(
            "CompressionCallback: no optimizer trains the compressor's model; return one that does "
            "from configure_optimizers()."
        )


def _is_logged(trainer: Trainer) -> bool:
    """Only a private member says so, and a release without it gets the figures at every step."""
    if trainer.is_last_batch or trainer.global_step == trainer.max_steps:
        return True
    return getattr(getattr(trainer, "_logger_connector", None), "should_update_logs", True)
