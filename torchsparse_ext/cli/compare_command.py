"""The `compare` command: measure a compressed folder against the model that it was made from."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..formats import DTYPES
from ..utils.errors import located
from ..utils.paging import paging
from . import options
from .terminal import AsJson, show


def compare(
    original: Annotated[
        str, Argument(metavar="ORIGINAL", help="The model's name on the Hub, or its folder.")
    ],
    folder: Annotated[str, Argument(metavar="FOLDER", help="The compressed model.")],
    data: Annotated[
        Path | None,
        Option(metavar="PATH", help="Input that calibration did not see. [default: made up]"),
    ] = None,
    columns: options.Columns = None,
    samples: Annotated[int | None, options.integer("Maximum number of examples.", 1)] = None,
    length: options.Length = 256,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    as_json: AsJson = False,
) -> None:
    """Measure what a compressed model has gained and lost."""
    names, sizes = options.check_columns(columns, data, "--data"), options.parse_shape(shape)
    if data is not None:
        data.stat()
    from .data.inputs import Inputs  # slow to import
    from .hf_model import Pretrained, quiet_transformers
    from .losses import warn_of_loss
    from .measurements import measure

    with quiet_transformers(), ExitStack() as stack:
        source, result = Pretrained(original), Pretrained(folder, may_be_compressed=True)
        if source.cls is not result.cls:
            raise ValueError(
                f"{folder}: it is a {result.cls.__name__}, and {original} a {source.cls.__name__}; "
                "give the model that it was made from."
            )
        place = (
            options.checked_device(device) if device else options.default_device(source.is_large)
        )
        if source.is_large:
            stack.enter_context(paging(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        packed = result.load(DTYPES[dtype] if dtype else None, place)
        inputs = Inputs(source.load(packed.dtype, place), source, length)
        if sizes:
            with located("--shape"):
                inputs.check_runs(inputs.of_shape(sizes), "a batch of that shape")
        batches = [] if data is None else inputs.read_all(data, names, samples)
        with located(folder):
            found = measure(inputs, packed, batches, f"examples of {data and data.name}", sizes)
    found.before["file_nbytes"], found.after["file_nbytes"] = source.file_nbytes, result.file_nbytes
    warn_of_loss(found, has_data=False)
    show({"model": original, "folder": folder, **found.to_json()}, found.table(), as_json)
