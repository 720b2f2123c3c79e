"""The commands `compress`, `inspect` and `info`, with their options and help texts."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

from ..reporting.table import Table
from . import info_command, inspect_command
from .flag_rules import Flags

app = Typer(
    help="Prune and quantize Hugging Face models, to make them smaller and faster.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

AsJson = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]


def _integer(text: str, low: int, high: int | None = None) -> Any:
    return Option(min=low, max=high, metavar="N", help=text)


@app.command()
def compress(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A model's name on the Hugging Face Hub, or a folder.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    calibration: Annotated[
        Path | None,
        Option(metavar="TEXT", help="A text file of typical input. It improves accuracy."),
    ] = None,
    recipe: Annotated[
        Path | None, Option(metavar="FILE", help="Rules to apply, instead of the next five flags.")
    ] = None,
    bits: Annotated[
        int | None, _integer("Bit width of the blocks' weights; 0 keeps floats. [default: 4]", 0, 8)
    ] = None,
    group_size: Annotated[
        int | None, _integer("How many weights share a quantization scale. [default: 32]", 1)
    ] = None,
    sparsity: Annotated[
        str | None,
        Option(metavar="AMOUNT", help="Prune the blocks' weights, as in 0.5, 50% or 2:4."),
    ] = None,
    embedding_bits: Annotated[
        int | None, _integer("Bit width of the token embedding and output head. [default: 8]", 0, 8)
    ] = None,
    activation_bits: Annotated[
        int | None, _integer("Also quantize the blocks' activations, to this bit width.", 2, 8)
    ] = None,
    samples: Annotated[int, _integer("Maximum number of calibration passages.", 1)] = 32,
    length: Annotated[int, _integer("Maximum number of tokens in a passage.", 2)] = 256,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"],
        Option(case_sensitive=False, help="The dtype that the model computes in."),
    ] = "float32",
    device: Annotated[str, Option(metavar="NAME", help="The torch device to work on.")] = "cpu",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a model that is already in DIR.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compress a Transformers model without training."""
    flags = Flags(bits, group_size, sparsity, embedding_bits, activation_bits)
    from . import compress_command  # imported late: transformers takes seconds to import

    compression = compress_command.Compression(
        model, out, flags, recipe, calibration, samples, length, dtype, device, overwrite
    )
    _show(*compression.run(), as_json)


@app.command()
def inspect(
    path: Annotated[
        Path, Argument(metavar="PATH", help="A file from tsx.save, or a model folder.")
    ],
    as_json: AsJson = False,
) -> None:
    """List the layers of a saved model without building it."""
    _show(*inspect_command.describe(path), as_json)


@app.command()
def info(as_json: AsJson = False) -> None:
    """Show the available backends and optional packages."""
    _show(*info_command.describe(), as_json)


def _show(data: dict[str, Any], table: Table, as_json: bool) -> None:
    text = json.dumps(data, indent=2) if as_json else table.to_text()
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
