"""Prints a command's result to stdout, and lines of progress to stderr."""

import json
import sys
from typing import Annotated, Any

from rich.console import Console
from typer import Option

from ..reporting.table import Table
from ..utils.text import printable

AsJson = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]


def show(data: dict[str, Any], table: Table, as_json: bool) -> None:
    text = json.dumps(data, indent=2) if as_json else table.to_text()
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def tell(message: str) -> None:
    """Print a line of progress that stays, in a log too."""
    print(printable(message), file=sys.stderr, flush=True)


def is_terminal() -> bool:
    return Console(stderr=True).is_terminal
