"""Reads the rows of CSV and TSV files, as spreadsheets and data sets save them."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .files import format_of, open_text, parts_of, whole_lines

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, whose commas are part of its text
_MAX_CELL, _ROWS_TO_INSPECT = 1 << 24, 50
_MAX_HEADING_WORDS = 6


def read_rows(path: Path) -> Iterator[dict[str, str]]:
    """Yield each row by its headings. With no header, the columns are named 1, 2 and so on."""
    csv.field_size_limit(max(_MAX_CELL, csv.field_size_limit()))
    is_tsv = format_of(path) != ".csv"
    quoting: Any = csv.QUOTE_NONE if is_tsv and not _is_quoted(path) else csv.QUOTE_MINIMAL
    with open_text(path) as file:
        lines = whole_lines(parts_of(file))
        head = list(itertools.islice(lines, _ROWS_TO_INSPECT))
        if declared := re.fullmatch(r"sep=(.)\n", head[0] if head else ""):  # Excel's first line
            head[0] = "\n"
        delimiter = declared[1] if declared else "\t" if is_tsv else _delimiter_of(head)
        reader = csv.reader(
            itertools.chain(head, lines),
            delimiter=delimiter,
            quoting=quoting,
            skipinitialspace=True,
            strict=delimiter != _NO_DELIMITER,
        )
        try:
            yield from _named(reader)
        except csv.Error as error:
            raise ValueError(
                f"line {reader.line_num}: {error}; close each quoted cell, and double the quotes "
                "inside it"
            ) from None


def _named(reader: Any) -> Iterator[dict[str, str]]:
    rows: Iterator[list[str]] = (row for row in reader if any(map(str.strip, row)))
    names = [cell.strip() for cell in next(rows, [])]
    if any(is_number(name) or len(name.split()) > _MAX_HEADING_WORDS for name in names):
        rows, names = itertools.chain([names], rows), [""] * len(names)
    names = [
        name if name and names.count(name) == 1 else str(number)
        for number, name in enumerate(names, 1)
    ]
    for row in rows:
        if any(map(str.strip, row[len(names) :])):
            raise ValueError(
                f"line {reader.line_num} has {len(row)} cells, and the first line {len(names)}; "
                "put quotes around a cell that contains the delimiter"
            )
        yield dict(zip(names, row, strict=False))


def is_number(text: str) -> bool:
    return re.fullmatch(r"\s*[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?%?\s*", text) is not None


def _delimiter_of(head: list[str]) -> str:
    """Return the delimiter that splits the first line, and most others into as many cells."""

    def fit(delimiter: str) -> tuple[bool, float, int]:
        widths = [len(row) for row in csv.reader(head, delimiter=delimiter) if row] or [1]
        return widths[0] > 1, widths.count(widths[0]) / len(widths), widths[0]

    best = max(_DELIMITERS, key=fit)
    return best if fit(best)[0] else _NO_DELIMITER


def _is_quoted(path: Path) -> bool:
    """Return whether a TSV file's quotes are a spreadsheet's. In data sets they are plain text."""
    with open_text(path) as file:
        rows = csv.reader(whole_lines(parts_of(file)), delimiter="\t", strict=True)
        try:
            return not any("\t" in cell and "\n" in cell for row in rows for cell in row)
        except csv.Error:
            return False
