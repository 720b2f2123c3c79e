"""Progress bars on stderr, which disappear when the work is done."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")


def tracked(description: str, items: Sequence[Item]) -> Iterable[Item]:
    """Iterate over `items` under a progress bar, which shows only in a terminal or a notebook."""
    from rich.console import Console  # here, to keep it out of the time to import the package
    from rich.progress import track

    console = Console(stderr=True)
    is_interactive = console.is_terminal or console.is_jupyter
    return track(items, description, console=console, transient=True) if is_interactive else items


def timed(description: str, seconds: float) -> Iterator[float]:
    """Yield the time elapsed, at least once and until `seconds` are up, under a progress bar."""
    start = time.monotonic()
    yield 0.0
    for second in tracked(description, range(1, math.ceil(seconds) + 1)):
        while (elapsed := time.monotonic() - start) < min(second, seconds):
            yield elapsed


@contextmanager
def working(description: str) -> Iterator[None]:
    """Show a bar of unknown length while the body runs, if stderr is a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as progress:
        progress.add_task(description, total=None)
        yield
