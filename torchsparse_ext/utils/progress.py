"""Progress bars on stderr."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def tracked(description: str, items: Sequence[Item]) -> Iterable[Item]:
    """Iterate over `items` under a progress bar, which shows only in a terminal or a notebook."""
    from rich.console import Console  # here, to keep it out of the time to import the package
    from rich.progress import track

    console = Console(stderr=True)
    is_interactive = console.is_terminal or console.is_jupyter
    return track(items, description, console=console, transient=True) if is_interactive else items
