"""Scheduled compression in an unmodified `Trainer`."""

import functools
import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn
from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ... import progress
from ...checkpoint.saving import write_atomically
from ...compressor import Compressor
from ...distillation import Distillation
from ...survey import prefix_of, unwrap
from ...transform import Transform
from .._following import Following

# Of a model with PEFT adapters, Trainer saves only those. Masks and the step go in this file.
_STATE_NAME = "compression_state.safetensors"


class CompressionCallback(TrainerCallback):
    """Advances `compressor` with each optimizer step, and logs `sparsity` and `bits` with the loss.

    `total_steps` is the trainer's, unless `compress` was given one. With `distillation`, that is
    the loss in training. Finishing is left to you: call `pack()` or `finalize()` after `train()`.
    """

    def __init__(self, compressor: Compressor, *, distillation: Distillation | None = None) -> None:
        self._following = Following(compressor, distillation)
        _end_with_every_run()

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, optimizer: Any, **_: Any
    ) -> None:
        self._following.check_model(model)
        if state.global_step and _has_adapters(model):
            self._load_state(_resumed_checkpoint(args, state))
        self._following.begin(optimizer, state.global_step, state.max_steps)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._following.before_step()

    def on_save(self, args: Any, state: Any, control: Any, *, model: nn.Module, **_: Any) -> None:
        if args.should_save and _has_adapters(model):
            path = _checkpoint(args, state) / _STATE_NAME
            write_atomically(path, _compression_state(self._root), {"format": "pt"})

    def on_train_end(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, **_: Any
    ) -> None:
        self._following.end()
        if args.load_best_model_at_end and state.best_model_checkpoint and _has_adapters(model):
            self._load_state(Path(state.best_model_checkpoint))

    @property
    def _root(self) -> nn.Module:
        return unwrap(self._following.compressor.model)

    def _load_state(self, checkpoint: Path) -> None:
        if not (checkpoint / _STATE_NAME).is_file():
            raise FileNotFoundError(
                f"{checkpoint / _STATE_NAME}: the masks that go with this checkpoint's adapter are "
                "not there; name its folder in TrainingArguments(resume_from_checkpoint=...) too."
            )
        saved = load_file(checkpoint / _STATE_NAME)
        if strangers := saved.keys() ^ _compression_state(self._root).keys():
            raise ValueError(
                f"{checkpoint / _STATE_NAME}: only one of this file and the model has "
                f"{min(strangers)}; compress the model with the checkpoint's rules."
            )
        self._root.load_state_dict(saved, strict=False)


def install() -> None:
    """The loggers come before any callback of the user's, which so cannot add to what they get."""
    plain = CallbackHandler.on_log

    @functools.wraps(plain)
    def on_log(self: Any, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> Any:
        for callback in self.callbacks if "loss" in logs else ():
            if isinstance(callback, CompressionCallback):
                logs.update(metrics := callback._following.metrics())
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
                    callback._following.end()

    Trainer.train = train


def _has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")


def _resumed_checkpoint(args: Any, state: Any) -> Path:
    """A callback is not told what `train()` was given, so the arguments' folder may be another."""
    saved = Path(str(args.resume_from_checkpoint), "trainer_state.json")
    if saved.is_file() and json.loads(saved.read_bytes())["global_step"] == state.global_step:
        return saved.parent
    return _checkpoint(args, state)


def _compression_state(model: nn.Module) -> dict[str, Any]:
    state = {name: model.get_buffer(name) for name in progress.COUNTERS}
    for name, module in model.named_modules():
        if isinstance(module, Transform):
            state |= module.state_dict(prefix=prefix_of(name))
    return {key: tensor.contiguous() for key, tensor in state.items()}
