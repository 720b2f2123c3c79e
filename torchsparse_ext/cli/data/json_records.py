"""Reads the records of JSON and JSONL files, one at a time."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import ijson

from .examples import USUAL_NAMES, ambiguous
from .files import open_text, parts_of, whole_lines


def read_json_lines(parts: Iterable[str]) -> Iterator[Any]:
    for number, line in enumerate(whole_lines(parts), 1):
        try:
            if line.strip():
                yield json.loads(line)
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise ValueError(
                f"line {number} is not JSON ({cause}); JSONL has one whole record on each line"
            ) from None


def is_record(line: str) -> bool:
    """Return whether a line is a whole JSON object, or a list of texts or objects."""
    try:
        value = json.loads(line)
    except (json.JSONDecodeError, RecursionError):
        return False
    is_list = isinstance(value, list) and any(isinstance(item, str | dict) for item in value)
    return is_list or isinstance(value, dict)


def read_json(path: Path, columns: Sequence[str]) -> Iterator[Any]:
    """Yield the items of a document's list of records. Many a ".json" file is really JSONL."""
    with open_text(path) as file:
        head = list(itertools.islice(filter(str.strip, parts_of(file)), 2))
    if not head:
        return
    with open_text(path) as file:
        if head[1:] and is_record(head[0]):
            yield from read_json_lines(parts_of(file))
            return
        try:
            prefix = _prefix_of_records(path, columns)
            items = ijson.items(_Utf8(file), prefix, multiple_values=True, use_float=True)
            if name := prefix.removesuffix("item").removesuffix("."):
                items = (_under(name, item, columns) for item in items)
            yield from items
        except ijson.JSONError as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise ValueError(f"it is not JSON ({cause}); check that the file is whole") from None


def _prefix_of_records(path: Path, columns: Sequence[str]) -> str:
    """Return ijson's path to the records: the document's items, or those of a list inside it."""
    names: dict[str, None] = {}
    with open_text(path) as file:
        events = ijson.parse(_Utf8(file), multiple_values=True, use_float=True)
        for prefix, event, _ in events:
            if (prefix, event) == ("", "start_array"):
                return "item"
            if (prefix, event) == ("", "end_map"):
                break
            key, _, last = prefix.rpartition(".")
            is_item = last == "item" and "item" not in key.split(".")
            if is_item and event in ("string", "start_map", "start_array"):
                names[key] = None
        if not names or next(events, None):  # one record, or several in a row
            return ""
    wanted = [column.lower() for column in columns] or USUAL_NAMES
    chosen = [name for name in names if name.lower() in wanted] or list(names)
    if len(chosen) > 1:
        raise ambiguous(chosen)
    return f"{chosen[0]}.item"


def _under(name: str, item: Any, columns: Sequence[str]) -> Any:
    """Return an item of the list `name` as a record, in which `columns` can name the list too."""
    is_named = name.lower() in map(str.lower, columns)
    return {name: item} if is_named or not isinstance(item, dict) else item


class _Utf8:
    """Hands ijson the UTF-8 that it needs, whatever the file's encoding."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        return self._file.read(size).encode()
