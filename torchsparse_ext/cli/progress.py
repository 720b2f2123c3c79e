"""Progress bars on stderr. They show only on a terminal, and disappear when the work is done."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

Item = TypeVar("Item")


@contextmanager
def working(description: str) -> Iterator[None]:
    """Show a progress bar of unknown length while the body runs."""
    with _progress() as progress:
        progress.add_task(description, total=None)
        yield


def tracked(description: str, items: Sequence[Item]) -> Iterator[Item]:
    """Yield `items` while showing how many are done."""
    with _progress() as progress:
        yield from progress.track(items, description=description)


def is_terminal() -> bool:
    return Console(stderr=True).is_terminal


def _progress() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not is_terminal(),
    )
