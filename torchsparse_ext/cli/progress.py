"""Progress, which is shown only on a terminal and gone when the work is."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

Item = TypeVar("Item")


@contextmanager
def working(description: str) -> Iterator[None]:
    with _progress() as progress:
        progress.add_task(description, total=None)
        yield


def tracked(description: str, items: Sequence[Item]) -> Iterator[Item]:
    with _progress() as progress:
        yield from progress.track(items, description=description)


def is_watched() -> bool:
    return Console(stderr=True).is_terminal


def _progress() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not is_watched(),
    )
