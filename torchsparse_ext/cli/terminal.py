"""Prints a command's result to stdout, and progress bars to stderr.

The bars show only on a terminal, and disappear when the work is done.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from typer import Option

from ..reporting.table import Table

AsJson = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]


def show(data: dict[str, Any], table: Table, as_json: bool) -> None:
    text = json.dumps(data, indent=2) if as_json else table.to_text()
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextmanager
def working(description: str) -> Iterator[None]:
    """Show a progress bar of unknown length while the body runs."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    console, hidden = Console(stderr=True), not is_terminal()
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=hidden
    ) as progress:
        progress.add_task(description, total=None)
        yield


def is_terminal() -> bool:
    return Console(stderr=True).is_terminal
