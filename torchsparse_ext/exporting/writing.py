"""`export`: checks the destination, has a format plan and write the model, and moves it in."""

import importlib
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import nn

from ..checkpoint.folders import CONFIG_NAME, move_in, replace_files, staging_folder
from ..model.modules import is_pretrained, unwrap
from ..model.rescaling import undo_rescaling_
from ..utils.errors import install_hint
from .base import Exporter
from .pretrained import (
    companions_in,
    copy_companions,
    source_folder,
    why_no_tokenizer,
    why_tokenizer_is_stale,
)
from .summary import Summary
from .weights import packed_weights


class Format(NamedTuple):
    """A format's name is also that of its extra, and of its module, which has an `EXPORTER`."""

    packages: tuple[str, ...]
    main_file: str  # in a folder; empty for a format that is one file with everything in it
    takes_example: bool = False


FORMATS = {
    "onnx": Format(("onnx", "onnxscript"), "model.onnx", takes_example=True),
    "gguf": Format(("gguf", "transformers"), ""),
    "compressed-tensors": Format(("transformers",), "model.safetensors"),
}
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "adapter_model*", "model.onnx")


def export(
    model: nn.Module, path: str | os.PathLike[str], format: str, *, example: Any = None
) -> Summary:
    """Write a packed model for another runtime, atomically, and return a summary.

    Every weight decodes to the packed one, or a ValueError says why the format cannot hold it.
    `format` is "onnx", "gguf" or "compressed-tensors". ONNX traces the model on the batch
    `example`, which a model of Transformers does not need.
    """
    model, path, exporter_class = unwrap(model), Path(path), find_exporter(format)
    if example is not None and not FORMATS[format].takes_example:
        raise ValueError(f"{format} is not traced, so it takes no example; leave that out.")
    main_file = check_destination(path, format)
    undo_rescaling_(model)
    with torch.inference_mode(False), torch.no_grad():
        exporter = exporter_class(model, packed_weights(model), example)
        try:
            nbytes = _write(exporter, main_file, format, is_folder=_is_folder(path, format))
        except (OSError, SafetensorError) as error:
            message = f"{path}: could not be written, and is left as it was: {error}"
            raise OSError(message) from error
    return Summary(str(path), format, nbytes, exporter.layers, exporter.notes)


def find_exporter(format: str) -> type[Exporter]:
    """Return the exporter of a format, or raise if it is unknown or its extra is not installed."""
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"Unknown format {format!r}; choose from {', '.join(FORMATS)}.")
    for package in FORMATS[format].packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            message = f"Exporting to {format} needs {package}; {install_hint(format)}."
            raise ImportError(message, name=package) from error
    return importlib.import_module(f".{format.replace('-', '_')}", __package__).EXPORTER


def _is_folder(path: Path, format: str) -> bool:
    names_a_file = format == "onnx" and path.suffix.lower() == ".onnx"
    return bool(FORMATS[format].main_file) and not names_a_file


def check_destination(path: Path, format: str) -> Path:
    """Return the main file to write, or raise if that would destroy more than an earlier export."""
    if not _is_folder(path, format):
        if path.is_dir():
            raise IsADirectoryError(f"{path}: is a folder; name a file, such as model.{format}.")
        if path.exists() and not path.is_file():
            raise OSError(f"{path}: is a pipe or a device, which would be replaced; name a file.")
        if format == "gguf" and path.exists() and not _is_gguf_or_empty(path):
            raise FileExistsError(f"{path}: is not a GGUF file, and would be lost; name another.")
        return path.resolve()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path}: is a file, and {format} needs a folder; name one.")
    config, main_file = path / CONFIG_NAME, path / FORMATS[format].main_file
    held = [file.name for pattern in _WEIGHT_FILES for file in path.glob(pattern)]
    if config.is_file() and b'"compressed-tensors"' in config.read_bytes():
        is_earlier_export = format == "compressed-tensors"
    else:
        is_earlier_export = format == "onnx" and held == [main_file.name]
    if (held := held or [CONFIG_NAME] * config.exists()) and not is_earlier_export:
        raise FileExistsError(
            f"{path}: holds another model, in {held[0]}, which would be lost; name another folder."
        )
    return path.resolve() / main_file.name


def _is_gguf_or_empty(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(4) in (b"GGUF", b"")


def _write(exporter: Exporter, main_file: Path, format: str, is_folder: bool) -> int:
    """Write all files to a temporary folder, and then move them in. Return their size."""
    folder = main_file.parent
    with staging_folder(next(filter(Path.exists, main_file.parents))) as staging:
        exporter.write(staging / main_file.name)
        obsolete = [f"{main_file.name}.data"] if format == "onnx" else []
        if FORMATS[format].main_file and is_pretrained(exporter.model):
            obsolete += _add_companions(exporter, staging, main_file, is_folder)
        nbytes = _flush(staging, folder)
        if format == "compressed-tensors":  # earlier shards go too
            move_in(staging, folder, obsolete=obsolete)
        else:
            replace_files(staging, folder, obsolete)
    return nbytes


def _add_companions(
    exporter: Exporter, staging: Path, main_file: Path, is_folder: bool
) -> list[str]:
    """Put the tokenizer and the like beside the model. Return those of an earlier export."""
    model, folder = exporter.model, main_file.parent
    earlier = companions_in(folder) + [CONFIG_NAME] * (folder / CONFIG_NAME).exists()
    if earlier and not is_folder:  # they are not ours to replace
        for path in staging.glob("*config.json"):
            path.unlink()
        exporter.notes.append(f"{folder} has a config or tokenizer already, so none was written.")
        return []
    if source := source_folder(model):
        copy_companions(source, staging)
    if reason := why_tokenizer_is_stale(model, source):
        exporter.caution(reason)
    if model.main_input_name == "input_ids" and (reason := why_no_tokenizer(model, source)):
        exporter.notes.append(reason)
        return []  # any that is there was put there by the user
    return [*earlier, "generation_config.json"] if CONFIG_NAME in earlier else []


def _flush(staging: Path, folder: Path) -> int:
    """Force each file to disk, with the permissions of the one it replaces. Return their size."""
    files = [path for path in staging.rglob("*") if path.is_file()]
    (ordinary := staging.with_name("ordinary")).touch()  # safetensors may make its files private
    for path in files:
        with open(path, "r+b") as file:
            os.fsync(file.fileno())
        earlier = folder / path.relative_to(staging)
        shutil.copymode(earlier if earlier.is_file() else ordinary, path)
    return sum(path.stat().st_size for path in files)
