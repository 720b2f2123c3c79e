"""Data files as people save them all give the same examples."""

import csv
import gzip
import io
import json
import os
import threading
import tracemalloc
from pathlib import Path

import pytest

pytest.importorskip("ijson", reason="needs the extra 'cli'")

from torchsparse_ext.cli.data.reading import read_examples
from torchsparse_ext.cli.data.sampling import Amount, Split, draw

TEXTS = [
    'He said "no, thanks"; she left.',
    "Москва — столица России",
    "北京是中国的首都，也是文化中心",  # noqa: RUF001
    '"Jaws" still bites, after all these years',
    "{braces} and a \\backslash stay as they are 🙂",
]
ROWS = [{"id": n, "text": text, "label": "good"} for n, text in enumerate(TEXTS)]
CHAT = [{"role": "user", "content": "Привет"}, {"role": "assistant", "content": "Hello"}]


def table(rows=ROWS, header=None, **options):
    writer = csv.writer(text := io.StringIO(), **options)
    writer.writerows([*[header or rows[0]] * (header != ()), *(row.values() for row in rows)])
    return text.getvalue()


def jsonl(records=ROWS):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def read(tmp_path):
    def read(name, content, *columns):
        content = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(content)
        return list(read_examples(tmp_path / name, columns))

    return read


FORMS = {
    "plain.txt": "\n".join(TEXTS),
    "blank-lines": "\n\n".join(TEXTS) + "\n \n",
    "windows.txt": "\r\n".join(TEXTS).encode("utf-16"),
    "old-mac.txt": "\r".join(TEXTS).encode("utf-8-sig"),
    "text.txt.gz": gzip.compress("\n".join(TEXTS).encode()),
    "gzipped-with-no-suffix": gzip.compress("\n".join(TEXTS).encode()),
    "comma.csv": table(),
    "EXCEL.CSV": table(header=["ID", " TEXT ", "LABEL"], delimiter=";").encode("utf-8-sig"),
    "declared.csv": "sep=;\r\n" + table(delimiter=";") + ";;\r\n",
    "unicode.csv": table(delimiter="\t").encode("utf-16"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "other-names.csv": table(header=["", "Review", "Mood"]),
    "no-header.csv": table(header=()),
    "one-column.csv": table([{"Review": text} for text in TEXTS]),
    "spreadsheet.tsv": table(delimiter="\t"),
    "unquoted.tsv": "sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in TEXTS),
    "table.csv.gz": gzip.compress(table().encode()),
    "lines.jsonl": jsonl() + "\n",
    "lines.jsonl.gz": gzip.compress(jsonl().encode()),
    "lines.json": jsonl(),
    "lines.txt": jsonl(),
    "blank-first.txt": "\n" + jsonl(),
    "excel-unicode.txt": table(delimiter="\t").encode("utf-16"),
    "strings.jsonl": jsonl(TEXTS),
    "gaps.jsonl": jsonl([{"id": 9}, *ROWS, {"text": None}, {"text": " "}]),
    "nested.jsonl": jsonl({"meta": {"id": "a1"}, "doc": {"body": text}} for text in TEXTS),
    "list.json": json.dumps(ROWS),
    "pretty.json": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1.5, "data": ROWS}, indent=1),
    "columns.json": json.dumps({"label": ["good"] * 5, "text": TEXTS}),
    "in-a-row.json": "".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_content_and_none_of_the_syntax(read, name):
    assert read(name, FORMS[name]) == TEXTS


def test_a_cell_may_span_lines_and_be_long(read):
    texts = ["one line\nand another one", "word " * 100_000 + "end"]
    assert read("a.csv", table([{"text": text, "n": 1} for text in texts])) == texts
    assert read("a.jsonl", jsonl({"text": text} for text in texts)) == texts


def test_a_single_column_keeps_its_unquoted_commas(read):
    assert read("a.csv", "text\nwell, well, well\n") == ["well, well, well"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("openai.jsonl", jsonl([{"id": "a b c", "messages": CHAT}])),
        ("bare.jsonl", jsonl([CHAT])),
        ("list.json", json.dumps([{"messages": CHAT}])),
        ("one.json", json.dumps({"model": "m", "messages": CHAT})),
        ("one-bare.json", json.dumps(CHAT)),
        ("messages.jsonl", jsonl(CHAT)),
        ("in-cells.csv", table([{"id": 1, "messages": json.dumps(CHAT)}])),
        (
            "sharegpt.json",
            '[{"conversations": [{"from": "human", "value": "Привет"},'
            '{"from": "gpt", "value": "Hello"}]}]',
        ),
        ("pandas.csv", table([{"id": 1, "messages": CHAT}])),
        ("pretty-cells.csv", table([{"id": 1, "messages": json.dumps(CHAT, indent=1)}])),
        ("text-key.jsonl", jsonl([[{"role": m["role"], "text": m["content"]} for m in CHAT]])),
        (
            "gemini.jsonl",
            '{"contents": [{"role": "user", "parts": [{"text": "Привет"}]},'
            '{"role": "model", "parts": ["Hello"]}]}',
        ),
        ("parts.jsonl", jsonl([[m | {"content": [{"text": m["content"]}]} for m in CHAT]])),
    ],
)
def test_chats_are_read_as_messages(read, name, content):
    (chat,) = read(name, content)
    assert [{key: message[key] for key in ("role", "content")} for message in chat] == CHAT


def test_pairs_are_found_by_their_usual_names_or_picked(read):
    pairs = [("who is it", "it is me"), ("what is it", "a small dog")]
    usual = [{"Hypothesis": b, "label": 1, "Premise": a} for a, b in pairs]
    assert read("a.csv", table(usual)) == read("a.jsonl", jsonl(pairs)) == pairs
    other = [{"de": b, "en": a} for a, b in pairs]
    assert read("b.tsv", table(other, delimiter="\t"), "EN", "de") == pairs
    nested = jsonl({"translation": row} for row in other)
    assert read("b.jsonl", nested, "translation.en") == [a for a, _ in pairs]


TWO = [{"id": 1, "title": "a short title", "body": "a much longer body"}]


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.csv", table(TWO), (), "any of 'title', 'body' may hold the text; .*--column NAME"),
        ("a.jsonl", jsonl(TWO), (), "any of 'title', 'body'"),
        ("a.json", json.dumps({"train": TWO, "test": TWO}), (), "any of 'train', 'test'"),
        ("a.csv", table(TWO), ["txt"], "no column 'txt'; its columns are 'id', 'title', 'body'"),
        ("a.jsonl", jsonl(TWO), ["id"], "'id' holds no text"),
        ("a.csv", table([{"chat": str(CHAT).replace("}, ", "}\n ")}]), (), "chat .*as JSONL"),
        ("squad.json", json.dumps([{"title": "Paris", "paragraphs": ROWS}]), (), "'paragraphs'"),
        ("a.jsonl", jsonl([{"id": "a1", "tokens": [*"abc"]}]), (), "inside the lists of 'tokens'"),
        ("a.csv", "x,y\n1,2\n", (), "holds no text; its columns are 'x', 'y'"),
        ("a.csv", "text,n\nwell, well,1\n", (), "line 2 has 3 cells.*put quotes"),
        ("a.csv", 'text,n\nfine,1\n"never closed,2\n', (), "line 3: .*close each quoted cell"),
        ("a.jsonl", jsonl() + '{"text": "cut', (), "line 6 is not JSON"),
        ("a.json", json.dumps(ROWS)[:-9], (), "it is not JSON"),
        ("a.csv", "text\nfine\ncafé\n".encode("cp1252"), (), "line 3 is not UTF-8.*as UTF-8"),
        ("a.json", '["café au lait"]'.encode("cp1252"), (), "not UTF-8"),
        ("a.txt", b"fine\n" * 9000 + b"\xff\n", (), "line 9001 is not UTF-8"),
        ("a.parquet", b"PAR1\x15\x00\x00", (), "not plain text; give text, CSV"),
        ("a.txt.gz", gzip.compress(os.urandom(999).hex().encode())[:-99], (), "gzip .*damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_file_that_is_ambiguous_or_damaged_gets_the_cause(read, name, content, columns, message):
    with pytest.raises(ValueError, match=message):
        read(name, content, *columns)


def test_a_list_of_a_document_is_picked_like_a_column(read):
    document = json.dumps({"train": ROWS[:2], "test": ROWS[2:]})
    assert read("a.json", document, "test") == TEXTS[2:]


def test_a_folder_is_read_in_order_without_its_hidden_files(tmp_path):
    for name, content in {"b/x.jsonl": jsonl(ROWS[1:]), "a.txt": TEXTS[0], "._a.txt": "\0"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content, "utf-8")
    (tmp_path / "README.md").write_text("# About this data set")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert list(read_examples(tmp_path)) == TEXTS
    (tmp_path / "b" / "y.jsonl").write_text("{")
    with pytest.raises(ValueError, match=r"b/y\.jsonl: line 1 is not JSON"):
        list(read_examples(tmp_path))


def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (writer := threading.Thread(target=pipe.write_text, args=(jsonl(),))).start()
    assert list(read_examples(pipe)) == TEXTS
    writer.join()


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.txt", lambda rows: " ".join(row["text"] for row in rows)),  # one endless line
        ("a.csv", table),
        ("a.jsonl", jsonl),
        ("a.json", json.dumps),
        ("b.json", lambda rows: json.dumps({"data": rows})),
    ],
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, form):
    Path(path := tmp_path / name).write_text(form([{"text": "some words " * 200, "n": 1}] * 3000))
    tracemalloc.start()
    try:
        assert len(draw(read_examples(path), 2)) == 2
        assert tracemalloc.get_traced_memory()[1] < 0.4 * path.stat().st_size
    finally:
        tracemalloc.stop()


def test_a_draw_covers_the_whole_file_and_a_larger_one_starts_alike():
    few, many = draw(range(10_000), 50), draw(range(10_000), 500)
    assert many[:50] == few and {item // 1000 for item in many} == set(range(10))


@pytest.mark.parametrize(
    ("count", "sizes"), [(100, (8, 20)), (10, (8, 2)), (5, (4, 1)), (1, (1, 0))]
)
def test_a_split_keeps_examples_back_unless_there_are_hardly_any(count, sizes):
    split = Split(range(count), Amount(8), Amount(99, size=40), lambda _: 2)
    assert (len(split.calibration), len(split.held_out)) == sizes
    assert sorted([*split.training, *split.held_out]) == list(range(count))


def test_an_example_that_repeats_is_never_on_both_sides():
    split = Split([*"abab", *"abcdcd", "e"], Amount(4), Amount(2), len)
    assert (split.held_out, split.training) == (["c", "d"], [*"ababab", "e"])
    assert Split("aaaaa", Amount(5), Amount(2), len).calibration == [*"aaaaa"]
