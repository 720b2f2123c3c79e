"""Takes back changes to how a model is put together. Changes to tensors' values stay."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn


def snapshot(model: nn.Module) -> Callable[[], None]:
    """A function that brings back every module's class, attributes, children and tensors."""
    saved = [
        (
            module,
            type(module),
            dict(vars(module)),
            {k: v.copy() for k, v in vars(module).items() if isinstance(v, dict | set)},
        )
        for module in model.modules()
    ]

    def restore() -> None:
        for module, cls, attributes, contents in saved:
            module.__class__ = cls
            vars(module).clear()
            vars(module).update(attributes)
            for name, content in contents.items():  # in place: hook handles refer to these
                attributes[name].clear()
                attributes[name].update(content)

    return restore


@contextmanager
def rolled_back_on_error(model: nn.Module) -> Iterator[None]:
    restore = snapshot(model)
    try:
        yield
    except BaseException:
        restore()
        raise
