"""The `torchsparse-ext` command. Results go to stdout; progress, warnings and errors to stderr."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..utils.errors import install_hint
from ..utils.text import printable

PROGRAM = "torchsparse-ext"
_NEEDED = ("typer", "transformers", "ijson", "PIL", "soundfile", "soxr")  # the extra `cli`


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Return 0, or 1 for bad input, 2 for a usage error, or 130 for Ctrl-C."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _print_message("warning", message)
        try:
            return _run(list(sys.argv[1:] if arguments is None else arguments))
        except ImportError as error:
            if error.name not in _NEEDED:
                raise
            needed = error.name if isinstance(error, ModuleNotFoundError) else f"newer {error.name}"
            _print_message("error", f"this command needs {needed}; {install_hint('cli')}.")
        except BrokenPipeError:  # a reader such as `head` has closed the pipe
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError as error:
            message = f"{error.filename}: {error.strerror}." if error.filename else error
            _print_message("error", message)
        except ValueError as error:
            _print_message("error", error)
    return 1


def _run(arguments: list[str]) -> int:
    import typer

    from .commands import app

    # This is UsageError, which some releases of typer import from click and others define.
    usage_error: Any = typer.BadParameter.__base__
    try:
        return app(arguments or ["--help"], prog_name=PROGRAM, standalone_mode=False) or 0
    except usage_error as error:
        command = error.ctx.command_path if error.ctx else PROGRAM
        _print_message("error", f"{error.format_message().rstrip('.')}; see {command} --help.")
        return 2
    except typer.Abort:
        return 130


def _print_message(kind: str, message: object) -> None:
    """Print an error or a warning to stderr, on one line."""
    print(f"{PROGRAM}: {kind}: {printable(' '.join(str(message).split()))}", file=sys.stderr)
