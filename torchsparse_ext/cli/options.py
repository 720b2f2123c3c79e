"""The options that `compress` and `compare` share, and their checks."""

import re
from typing import Annotated, Any, Literal

import torch
from typer import Option


def integer(text: str, low: int, high: int | None = None) -> Any:
    return Option(min=low, max=high, metavar="N", help=text)


Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="NAME", help="The data's column or key; give it twice for a pair."),
]
Length = Annotated[int, integer("Maximum number of tokens in an example.", 2)]
Shape = Annotated[
    str | None,
    Option(metavar="BxT", help="The batch to be served, such as 4x48 tokens, or 8 images."),
]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"] | None,
    Option(case_sensitive=False, help="The dtype that the model computes in. [default: its own]"),
]
Device = Annotated[
    str | None,
    Option(metavar="NAME", help="The torch device. [default: cpu; a GPU for a large model]"),
]


def parse_shape(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    sizes = re.split(r"\s*[x\u00d7,*]\s*", text.strip().lower())
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise ValueError(f"--shape: write it as 4x48, for 4 texts of 48 tokens; found {text!r}.")
    return tuple(map(int, sizes))


def check_columns(columns: list[str] | None, data: object, flag: str) -> list[str]:
    if columns and data is None:
        raise ValueError(f"--column picks from the data; add {flag} PATH.")
    if columns and len(columns) > 2:
        raise ValueError(f"--column: give one, or two for a pair; found {len(columns)}.")
    return columns or []


def checked_device(name: str) -> torch.device:
    try:
        (probe := torch.zeros(1, device=name.lower())).item()
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"--device: torch cannot compute on {name!r} here.") from None
    return probe.device


def default_device(is_large: bool) -> torch.device:
    """Return a GPU for a large model, if there is one. A small one is timed where it will run."""
    return checked_device("cuda" if is_large and torch.cuda.is_available() else "cpu")
