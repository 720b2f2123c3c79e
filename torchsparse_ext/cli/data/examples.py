"""Picks the content out of records: a text, a pair of texts, or a chat."""

import ast
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from .tables import is_number

Chat = list[dict[str, Any]]  # messages, each with a role and a content
Example = str | tuple[str, str] | Chat

USUAL_NAMES = ("text", "sentence", "content", "messages", "conversation", "conversations")
_USUAL_PAIRS = (
    *((f"{name}1", f"{name}2") for name in ("sentence", "text", "question")),
    *((f"{name}_a", f"{name}_b") for name in ("sentence", "text")),
    *(("text", "text_pair"), ("premise", "hypothesis"), ("anchor", "positive")),
    *(("query", "passage"), ("query", "document"), ("question", "context")),
    *(("question", "sentence"), ("prompt", "completion"), ("instruction", "output")),
)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}  # ShareGPT's and Gemini's
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_RECORDS_TO_INSPECT, _LONGEST_CHAT = 200, 16
_MESSAGE_KEYS = ("content", "value", "text", "parts")  # where a message has its text
_CHAT_START = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_WHOLE = ""  # the column of a record that is itself the content


def examples_in(records: Iterable[Any], columns: Sequence[str]) -> Iterator[Example]:
    """Yield each record's content, from the named columns or else from the obvious ones."""
    rows = map(_columns_of, records)
    if not (head := list(itertools.islice(rows, _RECORDS_TO_INSPECT))):
        return
    if not columns and all(_is_message(row) for row in head):
        yield from _chats(filter(None, map(_message, itertools.chain(head, rows))))
        return
    names = _named(head, columns) if columns else _obvious(head)
    for row in itertools.chain(head, rows):
        found = [content for name in names if (content := _content(row.get(name)))]
        if len(found) == 2 and isinstance(found[0], str) and isinstance(found[1], str):
            yield found[0], found[1]
        else:
            yield from found


def ambiguous(names: Sequence[str]) -> ValueError:
    return ValueError(
        f"any of {_listed(names)} may hold the text; pick one with --column NAME, or a pair by "
        "giving it twice"
    )


def _columns_of(record: Any, prefix: str = "") -> dict[str, Any]:
    """Return a record's values by name. Nested ones get names like "translation.en"."""
    if not isinstance(record, Mapping):
        is_row = isinstance(record, list) and not _content(record)
        return {str(n): v for n, v in enumerate(record, 1)} if is_row else {_WHOLE: record}
    found: dict[str, Any] = {}
    for key, value in record.items():
        is_nested = isinstance(value, Mapping)
        found |= _columns_of(value, f"{prefix}{key}.") if is_nested else {prefix + key: value}
    return found


def _content(value: Any) -> Example | None:
    if isinstance(value, str):
        if value.lstrip().startswith("[") and (chat := _chat_in_cell(value)):
            return chat
        return value.strip().replace("\r\n", "\n") or None
    if not isinstance(value, list) or not value:
        return None
    if len(value) == 2 and all(isinstance(item, str) for item in value):
        return value[0].strip(), value[1].strip()
    messages = [message for item in value if (message := _message(item))]
    return messages if len(messages) == len(value) else None


def _chat_in_cell(cell: str) -> Chat | None:
    """Return the chat that a table's cell holds as JSON, or as Python prints it."""
    is_chat = _CHAT_START.match(cell)
    for parse in (json.loads, ast.literal_eval) if is_chat else (json.loads,):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            chat = _content(parse(cell.strip()))
            return chat if isinstance(chat, list) else None
    if is_chat:
        raise ValueError(f"the chat in the cell {cell[:40]!r} is not JSON; save the data as JSONL")
    return None


def _message(item: Any) -> dict[str, Any] | None:
    if not isinstance(item, Mapping) or not isinstance(
        role := item.get("role", item.get("from")), str
    ):
        return None
    if not item.keys() & {*_MESSAGE_KEYS, "tool_calls", "function_call"}:
        return None
    return {**item, "role": _ROLES.get(role.lower(), role.lower()), "content": _text_of(item)}


def _text_of(part: Any) -> str:
    """Return the text of a message, or of its parts, only some of which are text."""
    if isinstance(part, Mapping):
        return _text_of(next((part[key] for key in _MESSAGE_KEYS if part.get(key)), None))
    return "".join(map(_text_of, part)) if isinstance(part, list) else str(part or "")


def _is_message(row: Mapping[str, Any]) -> bool:
    """Return whether a record is a turn of a chat, and not one with a column of that name."""
    message = _message(row) if row.keys() & {"content", "value"} else None
    return message is not None and message["role"] in _USUAL_ROLES


def _chats(messages: Iterable[dict[str, Any]]) -> Iterator[Chat]:
    """Group a log of single messages. A chat ends before a system message, or once it is long."""
    chat: Chat = []
    for message in messages:
        is_long = len(chat) >= _LONGEST_CHAT + (message["role"] != "user") * _LONGEST_CHAT
        if chat and (is_long or message["role"] == "system"):
            yield chat
            chat = []
        chat.append(message)
    yield chat


def _named(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> list[str]:
    present, names = list(dict.fromkeys(name for row in rows for name in row)), []
    for column in columns:
        found = [name for name in present if name.lower() == column.lower()]
        if not found:  # it may name a list of records, or a record inside each
            inner = [n for n in _candidates(rows) if n.lower().startswith(f"{column.lower()}.")]
            if not inner:
                raise ValueError(f"it has no column {column!r}; its columns are {_listed(present)}")
            names += _obvious([{name: row.get(name) for name in inner} for row in rows])
            continue
        names.append(column if column in found else found[0])
        if not any(_content(row.get(names[-1])) for row in rows):
            raise ValueError(f"its column {column!r} holds no text; pick another with --column")
    return names


def _obvious(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    candidates = _candidates(rows)
    by_name = {name.lower().rpartition(".")[2]: name for name in candidates}
    if len(by_name) == len(candidates):
        for pair in _USUAL_PAIRS:
            if all(name in by_name for name in pair):
                return [by_name[name] for name in pair]
    prose = [name for name in candidates if _is_prose([row.get(name) for row in rows])]
    usual = [name for name in candidates if name.lower().rpartition(".")[2] in USUAL_NAMES]
    if not (usual or prose) and (lists := _unread_lists(rows, candidates)):
        raise ValueError(
            f"its text seems to be inside the lists of {_listed(lists)}, which are not chats; save "
            "one text in each record, or pick another column with --column NAME"
        )
    for names in (usual, prose, candidates):
        if len(names) == 1:
            return names
    if candidates:
        raise ambiguous(prose or candidates)
    present = list(dict.fromkeys(name for row in rows for name in row if name))
    raise ValueError(f"it holds no text{f'; its columns are {_listed(present)}' * bool(present)}")


def _candidates(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the columns in which most values are text, and not numbers."""
    votes: dict[str, int] = {}
    for name, value in (item for row in rows for item in row.items() if item[1]):
        is_text = bool(_content(value)) and not (isinstance(value, str) and is_number(value))
        votes[name] = votes.get(name, 0) + (1 if is_text else -1)
    return [name for name, count in votes.items() if count > 0]


def _unread_lists(rows: Sequence[Mapping[str, Any]], candidates: Sequence[str]) -> list[str]:
    """Return the other columns that hold lists of texts or of records."""
    names = (
        name
        for row in rows
        for name, value in row.items()
        if isinstance(value, list) and any(isinstance(item, str | Mapping) for item in value)
    )
    return [name for name in dict.fromkeys(names) if name not in candidates]


def _is_prose(values: Sequence[Any]) -> bool:
    """Return whether most values have a few words, as labels, dates and identifiers do not."""

    def is_wordy(value: Any) -> bool:
        if not isinstance(value, str):
            return True
        # Chinese, Japanese and Thai are written with no spaces.
        return len(value.split()) > 2 or sum(letter >= "\u0e00" for letter in value) > 4

    present = [value for value in values if value]
    return 2 * sum(map(is_wordy, present)) > len(present)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
