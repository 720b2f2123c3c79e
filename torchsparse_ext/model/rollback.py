"""Undoes changes to how a model is put together, but not to the values in its tensors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from .step_state import StepState


def snapshot(model: nn.Module, *others: object) -> Callable[[], None]:
    """Return a function that restores every module's class, attributes, children and tensors.

    It restores the attributes of the `others` too.
    """
    owners: list[object] = [*model.modules(), *others]
    owners += [v for module in owners for v in vars(module).values() if isinstance(v, StepState)]
    saved = []
    for owner in owners:
        containers = {k: v.copy() for k, v in vars(owner).items() if isinstance(v, dict | set)}
        saved.append((owner, type(owner), dict(vars(owner)), containers))

    def restore() -> None:
        for owner, cls, attributes, contents in saved:
            owner.__class__ = cls
            vars(owner).clear()
            vars(owner).update(attributes)
            for name, content in contents.items():  # in place: hook handles refer to these
                attributes[name].clear()
                attributes[name].update(content)

    return restore


@contextmanager
def rolled_back_on_error(model: nn.Module, *others: object) -> Iterator[None]:
    restore = snapshot(model, *others)
    try:
        yield
    except BaseException:
        restore()
        raise


def restoring(owners: Iterable[object], attribute: str) -> ExitStack:
    """Return a context that, at its end, gives this attribute of each owner its present value."""
    undo = ExitStack()
    for owner in owners:
        undo.callback(setattr, owner, attribute, getattr(owner, attribute))
    return undo
