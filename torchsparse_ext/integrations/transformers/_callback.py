"""Scheduled compression in Transformers' `Trainer`, with no subclass of it."""

from pathlib import Path
from typing import Any

import transformers
from torch import nn

from ..._old_paths import set_renamed_state
from ...compressor import Compressor
from ...distillation import Distillation
from ...distributed.fsdp import reshard_
from ...model.modules import unwrap
from .._internals import wrap_trainer
from .._training_run import TrainingRun
from ._adapters import current_checkpoint, has_adapters, load_state, resumed_checkpoint, save_state


class CompressionCallback(transformers.TrainerCallback):
    """Advances `compressor` with each optimizer step, and logs `sparsity` and `bits` with the loss.

    `total_steps` is the trainer's, unless `compress` was given one. With `distillation`, its loss
    replaces the model's in training. Call `pack()` or `finalize()` yourself after `train()`.
    """

    __setstate__ = set_renamed_state

    def __init__(self, compressor: Compressor, *, distillation: Distillation | None = None) -> None:
        self._run = TrainingRun(compressor, distillation)
        wrap_trainer(transformers, CompressionCallback)  # not sooner: Trainer is slow to import

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, optimizer: Any, **_: Any
    ) -> None:
        wrap_trainer(transformers, CompressionCallback)  # if unpickled in a new process
        self._run.check_model(model)
        if state.global_step and has_adapters(model):
            load_state(self._resharded(model), resumed_checkpoint(args, state))
        self._run.begin(optimizer, state.global_step, state.max_steps)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._run.before_step()

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        if not wrap_trainer(transformers, CompressionCallback):
            self._add_metrics(*args, **kwargs)

    def on_save(self, args: Any, state: Any, control: Any, *, model: nn.Module, **_: Any) -> None:
        if has_adapters(model):
            save_state(self._resharded(model), current_checkpoint(args, state), args.should_save)

    def on_train_end(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, **_: Any
    ) -> None:
        self._run.end()
        if args.load_best_model_at_end and state.best_model_checkpoint and has_adapters(model):
            load_state(self._resharded(model), Path(state.best_model_checkpoint))

    def _resharded(self, model: nn.Module) -> nn.Module:
        """Return the compressor's model, after freeing any weights that FSDP has gathered."""
        reshard_(model)
        return unwrap(self._run.compressor.model)

    def _add_metrics(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if "loss" in logs:
            logs.update(metrics := self._run.metrics())
            for entry in state.log_history[-1:]:  # the copy of `logs` that Trainer has just made
                entry.update(metrics)
