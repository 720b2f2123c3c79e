"""Opens a data file as text, gzipped or not, and lists the files of a folder."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

_GZIP_MAGIC = b"\x1f\x8b"
_LONGEST_PART = 1 << 18
_FORMATS = "give text, CSV, TSV, JSON or JSONL, saved as UTF-8"


def format_of(path: Path) -> str:
    """Return the file's suffix in lower case, whether or not ".gz" follows it."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and normalize newlines."""
    with open(path, "rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        try:
            encoding = json.detect_encoding(file.peek(4)[:4])
            with io.TextIOWrapper(file, encoding) as text:
                yield text
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"its gzip data is damaged ({error}); copy it again") from None
        except UnicodeDecodeError as error:
            raise ValueError(f"it is not {error.encoding.upper()} text; {_FORMATS}") from None


def parts_of(file: TextIO) -> Iterator[str]:
    """Yield the lines, a very long one in parts."""
    number = 1
    try:
        while line := file.readline(_LONGEST_PART):
            if "\0" in line:
                raise ValueError(f"it contains NUL bytes, so it is not plain text; {_FORMATS}")
            number += line.endswith("\n")
            yield line
    except UnicodeDecodeError as error:  # the file is decoded some lines ahead
        number += error.object[: error.start].decode(error.encoding).count("\n")
        raise ValueError(
            f"line {number} is not {error.encoding.upper()} text; {_FORMATS}"
        ) from None


def whole_lines(parts: Iterable[str]) -> Iterator[str]:
    """Join the parts of each line again."""
    line = []
    for part in parts:
        line.append(part)
        if part.endswith("\n"):
            yield "".join(line)
            line.clear()
    if line:
        yield "".join(line)


def files_in(folder: Path) -> Iterator[Path]:
    """Yield the files at any depth, in a fixed order, but none that are hidden."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith((".", "__MACOSX"))
            and not here.is_relative_to(Path(parent, name).resolve())  # a link back up
        )
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
