"""The Typer application, with all of its commands."""

from typer import Typer

from .compare_command import compare
from .compress_command import compress
from .export_command import export
from .info_command import info
from .inspect_command import inspect

app = Typer(
    help="Prune and quantize Hugging Face models, to make them smaller and faster.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (compress, compare, export, inspect, info):
    app.command()(command)
