"""The hook that runs the backward pass, accumulates and clips gradients, and steps."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ...utils.errors import warn
from .._checks import require
from ._hook import Hook, Priority


class OptimizerProcessor:
    """Does the work of `OptimizerHook`. Subclass it for mixed precision, for example."""

    def initialize_optimizer(self, trainer: Any) -> None:
        trainer.optimizer.zero_grad()

    def before_forward(self, trainer: Any) -> None:
        pass

    def backward(
        self,
        trainer: Any,
        loss_keys: Sequence[str],
        cumulative_iters: int,
        grad_clip: Mapping[str, Any] | None,
    ) -> None:
        """Back-propagate the summed losses, and step if due. The logged losses stay unscaled."""
        outputs = trainer.train_outputs
        for key in loss_keys:
            if key not in outputs:
                raise KeyError(f"loss_keys names {key!r}, but the outputs are {list(outputs)}.")
        first, *others = (outputs[key] for key in loss_keys)
        (sum(others, first) / cumulative_iters).backward()
        if Hook.every_n_iters(trainer, cumulative_iters):
            if grad_clip is not None:
                self.clip_grads(trainer.model.parameters(), **grad_clip)
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()

    @staticmethod
    def clip_grads(params: Iterable[Tensor], **clip_args: Any) -> Tensor | None:
        """Clip the gradients, and return their earlier norm, or None if there are none."""
        trained = [p for p in params if p.requires_grad and p.grad is not None]
        return nn.utils.clip_grad_norm_(trained, **clip_args) if trained else None


class OptimizerHook(Hook):
    """Steps the optimizer once in every `cumulative_iters` iterations, counted across epochs."""

    PRIORITY = Priority.ABOVE_NORMAL

    def __init__(
        self,
        cumulative_iters: int = 1,
        grad_clip: Mapping[str, Any] | None = None,
        loss_keys: str | Sequence[str] = "loss",
        **kwargs: Any,
    ) -> None:
        keys = [loss_keys] if isinstance(loss_keys, str) else loss_keys
        require(
            isinstance(keys, list | tuple) and keys,
            f"loss_keys must be a key of the model's outputs, or a list of them; found {keys!r}.",
        )
        require(
            isinstance(cumulative_iters, int) and cumulative_iters > 0,
            f"cumulative_iters must be a positive whole number, found {cumulative_iters!r}.",
        )
        self.cumulative_iters, self.grad_clip, self.loss_keys = cumulative_iters, grad_clip, keys
        self.processor = OptimizerProcessor()
        self._unapplied = 0

    def set_processor(self, processor: OptimizerProcessor) -> None:
        self.processor = processor

    def before_run(self, trainer: Any) -> None:
        trainer.cumulative_iters = self.cumulative_iters
        self.processor.initialize_optimizer(trainer)

    def before_train_iter(self, trainer: Any) -> None:
        self.processor.before_forward(trainer)

    def after_train_iter(self, trainer: Any) -> None:
        self.processor.backward(trainer, self.loss_keys, self.cumulative_iters, self.grad_clip)
        self._unapplied = (getattr(trainer, "iter", -1) + 1) % self.cumulative_iters

    def after_run(self, trainer: Any) -> None:
        if self._unapplied:
            warn(
                f"The gradients of the last {self._unapplied} iterations were not applied; make "
                f"the run a multiple of cumulative_iters ({self.cumulative_iters}) long."
            )


class NoneOptimizerHook(OptimizerHook):
    """Replaces `OptimizerHook` in a training loop that steps the optimizer itself."""

    def __init__(
        self,
        cumulative_iters: int = 1,
        grad_clip: Mapping[str, Any] | None = None,
        loss_keys: str | Sequence[str] = "loss",
    ) -> None:
        super().__init__(cumulative_iters, grad_clip, loss_keys)

    def before_run(self, trainer: Any) -> None:
        pass

    def after_train_iter(self, trainer: Any) -> None:
        pass
