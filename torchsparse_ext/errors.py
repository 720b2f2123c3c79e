"""Says where an error arose."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def located(where: str) -> Iterator[None]:
    """Puts the name of a layer, rule or file in front of any ValueError raised inside."""
    try:
        yield
    except ValueError as error:
        message = str(error) if str(error).endswith((".", "?")) else f"{error}."
        raise ValueError(f"{where or 'the model'}: {message}") from None
