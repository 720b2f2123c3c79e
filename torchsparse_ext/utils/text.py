"""Reads text files in any Unicode encoding, parses percentages, and escapes text for display."""

import json
import os
import re


def read_text(path: str | os.PathLike[str], max_bytes: int | None = None) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and normalize newlines."""
    with open(path, "rb") as file:  # read past the limit, since a pipe has no size to check
        content = file.read(None if max_bytes is None else max_bytes + 1)
    if max_bytes is not None and len(content) > max_bytes:
        raise ValueError(f"it is past the limit of {max_bytes:,} bytes; is it the right file?")
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise ValueError(
            f"line {line} is not {encoding.removesuffix('-sig').upper()} text; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError("it contains NUL bytes, so it is not plain text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_percentage(text: str) -> float | None:
    """Return 0.9 for "90%", and None if `text` is not a percentage."""
    found = re.fullmatch(r"\s*(\d+(\.\d*)?|\.\d+)\s*%\s*", text)
    return found and float(f"{found[1]}e-2")


def printable(text: str) -> str:
    """Escape newlines and control characters, so that a terminal does not interpret them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
