"""Scheduled compression in an unmodified `Trainer`."""

import functools
from pathlib import Path
from typing import Any

from torch import nn
from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from ...compressor import Compressor
from ...distillation import Distillation
from ...distributed.fsdp import reshard_
from ...model.modules import unwrap
from .._training_run import TrainingRun
from ._adapters import current_checkpoint, has_adapters, load_state, resumed_checkpoint, save_state


class CompressionCallback(TrainerCallback):
    """Advances `compressor` with each optimizer step, and logs `sparsity` and `bits` with the loss.

    `total_steps` is the trainer's, unless `compress` was given one. With `distillation`, that is
    the loss in training. Finishing is left to you: call `pack()` or `finalize()` after `train()`.
    """

    def __init__(self, compressor: Compressor, *, distillation: Distillation | None = None) -> None:
        self._run = TrainingRun(compressor, distillation)
        _end_with_every_run()

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, optimizer: Any, **_: Any
    ) -> None:
        self._run.check_model(model)
        if state.global_step and has_adapters(model):
            load_state(self._at_rest(model), resumed_checkpoint(args, state))
        self._run.begin(optimizer, state.global_step, state.max_steps)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._run.before_step()

    def on_save(self, args: Any, state: Any, control: Any, *, model: nn.Module, **_: Any) -> None:
        if has_adapters(model):
            save_state(self._at_rest(model), current_checkpoint(args, state), args.should_save)

    def on_train_end(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, **_: Any
    ) -> None:
        self._run.end()
        if args.load_best_model_at_end and state.best_model_checkpoint and has_adapters(model):
            load_state(self._at_rest(model), Path(state.best_model_checkpoint))

    def _at_rest(self, model: nn.Module) -> nn.Module:
        """The compressor's part of the trainer's model, none of whose weights FSDP has gathered."""
        reshard_(model)
        return unwrap(self._run.compressor.model)


def install() -> None:
    """The loggers come before any callback of the user's, which so cannot add to what they get."""
    plain = CallbackHandler.on_log

    @functools.wraps(plain)
    def on_log(self: Any, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> Any:
        for callback in self.callbacks if "loss" in logs else ():
            if isinstance(callback, CompressionCallback):
                logs.update(metrics := callback._run.metrics())
                for entry in state.log_history[-1:]:  # a copy of `logs`, made just now
                    entry.update(metrics)
        return plain(self, args, state, control, logs, **kwargs)

    CallbackHandler.on_log = on_log


@functools.cache
def _end_with_every_run() -> None:
    """No callback hears of an error or an interrupt, after which its hooks would stay."""
    from transformers import Trainer  # only now, as loading a model has no use for its imports

    plain = Trainer.train

    @functools.wraps(plain)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return plain(self, *args, **kwargs)
        finally:
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, CompressionCallback):
                    callback._run.end()

    Trainer.train = train
