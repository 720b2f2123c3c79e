"""The `torchsparse-ext` command. Results go to stdout; progress, warnings and errors to stderr."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..utils.text import printable

PROGRAM = "torchsparse-ext"


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 for bad input, 2 for a wrong command line, 130 for Ctrl-C."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            return _run(list(sys.argv[1:] if arguments is None else arguments))
        except ImportError as error:
            if error.name not in ("typer", "transformers"):
                raise
            later = "" if isinstance(error, ModuleNotFoundError) else "a later "
            _say("error", f"this needs {later}{error.name}: pip install 'torchsparse-ext[cli]'")
        except BrokenPipeError:  # the reader, such as `head`, has had enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError as error:
            _say("error", f"{error.filename}: {error.strerror}." if error.filename else error)
        except ValueError as error:
            _say("error", error)
    return 1


def _run(arguments: list[str]) -> int:
    import typer

    from .commands import app

    # Some releases of typer take this from click, and others have a copy of their own.
    usage_error: Any = typer.BadParameter.__base__
    try:
        return app(arguments or ["--help"], prog_name=PROGRAM, standalone_mode=False) or 0
    except usage_error as error:
        command = error.ctx.command_path if error.ctx else PROGRAM
        _say("error", f"{error.format_message().rstrip('.')}; see {command} --help.")
        return 2
    except typer.Abort:
        return 130


def _say(kind: str, message: object) -> None:
    print(f"{PROGRAM}: {kind}: {printable(' '.join(str(message).split()))}", file=sys.stderr)


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    _say("warning", message)
