"""Reads the examples of a text file or folder, in whichever format it is."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...utils.errors import located
from .examples import USUAL_NAMES, Example, examples_in
from .files import files_in, format_of, open_text, parts_of
from .json_records import is_record, read_json, read_json_lines
from .tables import read_rows

_TABLES, _JSON_LINES = (".csv", ".tsv", ".tab"), (".jsonl", ".ndjson")
_IN_FOLDERS = (*_TABLES, *_JSON_LINES, ".json", ".txt", ".md")
_NOT_DATA = ("readme", "license", "licence")


def read_examples(path: Path, columns: Sequence[str] = ()) -> Iterator[Example]:
    """Yield the examples in order. Each line of plain text is one."""
    if not path.is_dir():
        yield from _read_file(path, columns)
        return
    files = (file for file in files_in(path) if format_of(file) in _IN_FOLDERS)
    files = (file for file in files if file.stem.lower() not in _NOT_DATA)
    if (first := next(files, None)) is None:
        raise ValueError(
            f"the model reads text, and the folder has no {', '.join(_IN_FOLDERS)} file"
        )
    for file in itertools.chain([first], files):
        with located(str(file.relative_to(path))):
            yield from _read_file(file, columns)


def _read_file(path: Path, columns: Sequence[str]) -> Iterator[Example]:
    if (suffix := format_of(path)) in _TABLES or _has_tabbed_header(path, columns):
        yield from examples_in(read_rows(path), columns)
    elif suffix == ".json":
        yield from examples_in(read_json(path, columns), columns)
    else:
        yield from _read_lines(path, columns)


def _has_tabbed_header(path: Path, columns: Sequence[str]) -> bool:
    """Return whether a ".txt" file is a table, since that is how Excel names its TSV."""
    if format_of(path) != ".txt" or not path.is_file():
        return False
    with open_text(path) as file:
        cells = [cell.strip(' "\n') for cell in next(parts_of(file), "").lower().split("\t")]
    return len(cells) > 1 and bool(columns or {*cells} & {*USUAL_NAMES})


def _read_lines(path: Path, columns: Sequence[str]) -> Iterator[Example]:
    """Read JSONL, whatever its name, or else plain text. It is read once, so it may be a pipe."""
    with open_text(path) as file:
        parts = parts_of(file)
        blanks = 0  # they are put back, for the line numbers in errors
        while (first := next(parts, "")).isspace():
            blanks += 1
        parts = itertools.chain(itertools.repeat("\n", blanks), [first], parts)
        if format_of(path) in _JSON_LINES or is_record(first):
            yield from examples_in(read_json_lines(parts), columns)
        elif columns:
            raise ValueError("it is plain text, which has no columns; leave --column out")
        else:
            yield from filter(None, map(str.strip, parts))
