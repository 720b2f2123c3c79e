"""The base of all hooks, and the order in which they run."""

import importlib
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, ClassVar, TypeVar

AnyHook = TypeVar("AnyHook")

# Each stage that falls back on a more general one.
_FALLBACKS = {
    f"{when}_{mode}_{unit}": f"{when}_{unit}"
    for when in ("before", "after")
    for mode in ("train", "val")
    for unit in ("epoch", "iter")
}


class Priority(IntEnum):
    """Lower values run first. They are ints, which ModelScope's trainer accepts too."""

    HIGHEST = 0
    VERY_HIGH = 10
    HIGH = 30
    ABOVE_NORMAL = 40
    NORMAL = 50
    BELOW_NORMAL = 60
    LOW = 70
    VERY_LOW = 90
    LOWEST = 100


def get_priority(priority: Any) -> int:
    """From a `Priority` (ours or ModelScope's), its name in any case, or an int from 0 to 100."""
    value = getattr(priority, "value", priority)
    if isinstance(value, str):
        if value.upper() not in Priority.__members__:
            raise KeyError(f"Unknown priority {value!r}; use {', '.join(Priority.__members__)}.")
        return Priority[value.upper()].value
    if not isinstance(value, int):
        raise TypeError(f"A priority is a Priority, its name or an int, found {priority!r}.")
    if not 0 <= value <= 100:
        raise ValueError(f"A priority is from 0 to 100, found {value}.")
    return value


def sort_hooks(hooks: Iterable[AnyHook]) -> list[AnyHook]:
    """The order to call them in, at every stage: by priority, and among equals as given."""
    return sorted(hooks, key=lambda hook: get_priority(getattr(hook, "PRIORITY", Priority.NORMAL)))


class Hook:
    """Each callback takes the trainer. Those of training and evaluation share fallbacks."""

    PRIORITY: ClassVar[Any] = Priority.NORMAL
    stages = (
        *("after_init", "before_run", "before_val", "before_train_epoch", "before_train_iter"),
        *("after_train_iter", "after_train_epoch", "before_val_epoch", "before_val_iter"),
        *("after_val_iter", "after_val_epoch", "after_run", "after_val"),
    )

    def _do_nothing(self, trainer: Any) -> None:
        pass

    after_init = before_run = after_run = before_val = after_val = _do_nothing
    before_epoch = after_epoch = before_iter = after_iter = _do_nothing

    def before_train_epoch(self, trainer: Any) -> None:
        self.before_epoch(trainer)

    def after_train_epoch(self, trainer: Any) -> None:
        self.after_epoch(trainer)

    def before_train_iter(self, trainer: Any) -> None:
        self.before_iter(trainer)

    def after_train_iter(self, trainer: Any) -> None:
        self.after_iter(trainer)

    before_val_epoch, after_val_epoch = before_train_epoch, after_train_epoch
    before_val_iter, after_val_iter = before_train_iter, after_train_iter

    @staticmethod
    def every_n_epochs(trainer: Any, n: int) -> bool:
        return n > 0 and (trainer.epoch + 1) % n == 0

    @staticmethod
    def every_n_inner_iters(trainer: Any, n: int) -> bool:
        return n > 0 and (trainer.inner_iter + 1) % n == 0

    @staticmethod
    def every_n_iters(trainer: Any, n: int) -> bool:
        return n > 0 and (trainer.iter + 1) % n == 0

    @staticmethod
    def end_of_epoch(trainer: Any) -> bool:
        return trainer.inner_iter + 1 == trainer.iters_per_epoch

    @staticmethod
    def is_last_epoch(trainer: Any) -> bool:
        return trainer.epoch + 1 == trainer.max_epochs

    @staticmethod
    def is_last_iter(trainer: Any) -> bool:
        return trainer.iter + 1 == trainer.max_iters

    def get_triggered_stages(self) -> list[str]:
        def is_overridden(name: str) -> bool:
            return getattr(type(self), name) is not getattr(Hook, name)

        return [s for s in self.stages if is_overridden(s) or is_overridden(_FALLBACKS.get(s, s))]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def register_with_modelscope(*hooks: type[Hook]) -> None:
    """Makes a ModelScope trainer build these classes where its config names theirs."""
    try:
        builder = importlib.import_module("modelscope.trainers.hooks.builder")
        # Its own register when they are first imported, and would fail to if ours were there.
        for module in ("compression.sparsity_hook", "optimizer.base"):
            importlib.import_module(f"modelscope.trainers.hooks.{module}")
    except ImportError as error:
        raise ImportError(
            f"ModelScope's trainer cannot be imported ({error}); "
            "install it with pip install 'torchsparse-ext[modelscope]'."
        ) from error
    for hook in hooks:
        builder.HOOKS.register_module(module_name=hook.__name__, module_cls=hook, force=True)
