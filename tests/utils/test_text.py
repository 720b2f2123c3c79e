import pytest

from torchsparse_ext.compat import deepspeed as ds
from torchsparse_ext.rules.recipe import read_recipe
from torchsparse_ext.utils.text import parse_percentage, printable, read_text

TEXT = "café 模型\n\nsecond\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize("read", [read_recipe, ds.get_compression_config])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{\n\ncafé".encode("cp1252"), "line 3 is not UTF-8 text; save it as UTF-8"),
        ("{\né".encode("utf-8-sig")[:-1], "line 2 is not UTF-8 text"),
        ("{\n}".encode("utf-16")[:-1], "line 2 is not UTF-16 text"),
        (b"PK\3\4\0\0", "not plain text"),
        (b"[" * 10**5, "nested"),
    ],
    ids=["cp1252", "cut utf-8", "cut utf-16", "zip", "deep"],
)
def test_what_cannot_be_read_is_named(tmp_path, read, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=f"file: .*{message}"):
        read(tmp_path / "file")


def test_a_deepspeed_block_in_capitals_gets_a_warning():
    with pytest.warns(match="'COMPRESSION_TRAINING' is ignored; did you mean"):
        ds.get_compression_config({"COMPRESSION_TRAINING": {}})


def test_percentages():
    found = map(parse_percentage, ["90%", " 33.3 %", ".5%", "0%", "90", "9,5%", "%"])
    assert list(found) == [0.9, 0.333, 0.005, 0.0, None, None, None]


def test_control_characters_are_escaped():
    assert printable("é 模\x1b[2J\n\u202e") == r"é 模\x1b[2J\n\u202e"
