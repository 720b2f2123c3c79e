"""The verbs and their options."""

import json
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from ..reporting.table import Table
from . import info_command, inspect_command
from .flag_rules import Flags

app = Typer(
    help="Makes Hugging Face models smaller and faster.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

AsJson = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]


class Dtype(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


@app.command()
def compress(
    model: Annotated[str, Argument(metavar="MODEL", help="A name on the Hub, or a folder.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    calibration: Annotated[
        Path | None,
        Option(metavar="TEXT", help="A file of typical text, which makes the result better."),
    ] = None,
    recipe: Annotated[
        Path | None, Option(metavar="FILE", help="Rules to apply, instead of the next five flags.")
    ] = None,
    bits: Annotated[
        int | None,
        Option(
            min=0, max=8, metavar="N", help="For the blocks' weights; 0 keeps floats. [default: 4]"
        ),
    ] = None,
    group_size: Annotated[
        int | None, Option(min=1, metavar="N", help="Weights that share a scale. [default: 32]")
    ] = None,
    sparsity: Annotated[
        str | None, Option(metavar="SHARE", help="Prune the blocks, as in 0.5, 50% or 2:4.")
    ] = None,
    embedding_bits: Annotated[
        int | None,
        Option(
            min=0, max=8, metavar="N", help="For the embedding and the output head. [default: 8]"
        ),
    ] = None,
    activation_bits: Annotated[
        int | None, Option(min=2, max=8, metavar="N", help="Round the blocks' inputs too.")
    ] = None,
    samples: Annotated[
        int, Option(min=1, metavar="N", help="The most passages to calibrate on.")
    ] = 32,
    length: Annotated[int, Option(min=2, metavar="N", help="The most tokens in a passage.")] = 256,
    dtype: Annotated[
        Dtype, Option(case_sensitive=False, help="What the model computes in.")
    ] = Dtype.float32,
    device: Annotated[str, Option(metavar="NAME", help="Where to do the work.")] = "cpu",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the files of a model that is in DIR already.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compress a model in one shot, and save it packed."""
    flags = Flags(bits, group_size, sparsity, embedding_bits, activation_bits)
    from . import compress_command  # only now, as transformers takes seconds to import

    compression = compress_command.Compression(
        model, out, flags, recipe, calibration, samples, length, dtype.value, device, overwrite
    )
    _show(*compression.run(), as_json)


@app.command()
def inspect(
    path: Annotated[Path, Argument(metavar="PATH", help="A saved file or folder.")],
    as_json: AsJson = False,
) -> None:
    """Describe a checkpoint, without building its model."""
    _show(*inspect_command.describe(path), as_json)


@app.command()
def info(as_json: AsJson = False) -> None:
    """Show the backends and extras, and why any is missing."""
    _show(*info_command.describe(), as_json)


def _show(data: dict[str, Any], table: Table, as_json: bool) -> None:
    text = json.dumps(data, indent=2) if as_json else table.to_text()
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
