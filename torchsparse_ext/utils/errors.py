"""Errors and warnings that say where a problem arose, and checks on the values of options."""

import inspect
import math
import warnings
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from numbers import Real
from typing import Any

_LIBRARIES = ("torchsparse_ext", "torch", "contextlib")
_FLOAT32_MAX = 3.4e38  # numeric options are used in float32 arithmetic
_MAX_LENGTH = 2000  # longer messages are shortened, since one may quote a whole file


@contextmanager
def located(where: str) -> Iterator[None]:
    """Prefix any ValueError raised in the body with `where`, the name of a layer, rule or file."""
    try:
        yield
    except ValueError as error:
        message = str(error) if str(error).endswith((".", "?")) else f"{error}."
        message = f"{where or 'the model'}: {message}"
        if len(message) > _MAX_LENGTH:
            message = f"{message[: _MAX_LENGTH // 2]} ... {message[-_MAX_LENGTH // 4 :]}"
        raise ValueError(message) from None


def warn(message: str) -> None:
    """Issue a warning that points at the nearest caller outside this package and torch."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def and_more(items: Sized) -> str:
    """Return " (and N more)", for a message that names only the first of `items`."""
    return f" (and {len(items) - 1} more)" if len(items) > 1 else ""


def install_hint(extra: str) -> str:
    """Return how to install an extra. The project is not on PyPI, so its name would not do."""
    return f"run pip install '.[{extra}]' in a clone of torchsparse_ext"


def check_count(name: str, value: Any) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a positive whole number, found {value!r}")


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not max(low, -_FLOAT32_MAX) <= value <= min(high, _FLOAT32_MAX):
        bounds = f" from {low:g} to {high:g}" if math.isfinite(high) else ""
        raise ValueError(f"{name} must be a number{bounds}, found {value!r}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, found {value!r}")
