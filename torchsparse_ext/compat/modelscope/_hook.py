"""The base class of ModelScope's hooks, and the order in which hooks run."""

import importlib
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, ClassVar, TypeVar

from ...utils.errors import install_hint

AnyHook = TypeVar("AnyHook")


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
    """Return the value of a `Priority` (also ModelScope's), its name, or an int from 0 to 100."""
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
    """Return the hooks in calling order: by priority, and otherwise in the order given."""
    return sorted(hooks, key=lambda hook: get_priority(getattr(hook, "PRIORITY", Priority.NORMAL)))


class Hook:
    """A set of callbacks, one for each stage of a run, which take the trainer.

    Stages such as `before_train_iter` and `before_val_iter` call `before_iter` unless overridden.
    """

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
        """Return the stages for which this class overrides the callback or its fallback."""

        def is_overridden(name: str) -> bool:
            return getattr(type(self), name) is not getattr(Hook, name)

        fallbacks = {s: s.replace("_train_", "_").replace("_val_", "_") for s in self.stages}
        return [s for s in self.stages if is_overridden(s) or is_overridden(fallbacks[s])]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def register_with_modelscope(*hooks: type[Hook]) -> None:
    """Make ModelScope's trainer build these classes in place of its hooks of the same name."""
    try:
        builder = importlib.import_module("modelscope.trainers.hooks.builder")
        # ModelScope registers its hooks on first import, which fails if their names are taken.
        for module in ("compression.sparsity_hook", "optimizer.base"):
            importlib.import_module(f"modelscope.trainers.hooks.{module}")
    except ImportError as error:
        hint = install_hint("modelscope")
        raise ImportError(f"ModelScope's trainer cannot be imported ({error}); {hint}.") from error
    for hook in hooks:
        builder.HOOKS.register_module(module_name=hook.__name__, module_cls=hook, force=True)
