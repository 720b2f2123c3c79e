"""Loads and saves a Hugging Face model together with its tokenizer and preprocessor."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file, logging

from ..integrations import transformers as _  # noqa: F401
from ..model.step_state import STEP
from ..utils.errors import located
from .progress import is_terminal

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
_COPIED_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Pretrained:
    name: str
    model: Any
    tokenizer: Any  # None if the model has no tokenizer

    @staticmethod
    def load(name: str, dtype: torch.dtype) -> "Pretrained":
        """Load from the Hub or a folder. Code from the model's repository is never run."""
        with located(name), _as_value_error():
            if Path(name).is_file() or (Path(name).is_dir() and not _find(name, "config.json")):
                raise ValueError("it is not a folder with a config.json, as save_pretrained writes")
            try:
                config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            except OSError as error:
                if Path(name).is_dir():
                    raise
                raise ValueError(
                    f"no such folder, and the Hub download failed: {_first_line(error)}"
                ) from None
            if hasattr(config, "quantization_config"):
                raise ValueError("it is compressed already; start from the original model")
            model, found = _class_of(config).from_pretrained(
                name, dtype=dtype, output_loading_info=True, trust_remote_code=False
            )
            if missing := found["missing_keys"]:
                raise ValueError(
                    f"its files lack {min(missing)}, which would be left random; "
                    "check the architectures in its config.json"
                )
            if any(key.endswith(STEP) for key in found["unexpected_keys"]):
                raise ValueError(
                    "it was saved in the middle of compression, and its masks would be lost; "
                    "resume it in Python, and call pack() before saving"
                )
            tokenizer = None
            if any(_find(name, file) for file in _TOKENIZER_FILES):
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    name, trust_remote_code=False
                )
        return Pretrained(name, model.eval(), tokenizer)

    @property
    def file_nbytes(self) -> int | None:
        """The size of the weight files that the model was loaded from."""
        config = _find(self.name, "config.json")
        return None if config is None else weights_nbytes(config.parent)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        # transformers saves an unpacked model's weights as readable by their owner only.
        for path in folder.glob("*.safetensors"):
            shutil.copymode(folder / "config.json", path)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
        for name in _COPIED_FILES:
            if source := _find(self.name, name):
                shutil.copyfile(source, folder / name)


def weights_nbytes(folder: Path) -> int | None:
    for pattern in ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model*.bin"):
        if files := list(folder.glob(pattern)):
            return sum(file.stat().st_size for file in files)
    return None


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' warnings, and its progress bars unless stderr is a terminal."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if had_bars and not is_terminal():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _class_of(config: Any) -> Any:
    """Return the class that saved the model, so that its task head is loaded too."""
    if not config.architectures:
        raise ValueError("its config.json names no architectures; add the model's class there")
    if not hasattr(transformers, name := config.architectures[0]):
        raise ValueError(f"transformers has no {name}; upgrade it, or compress the model in Python")
    return getattr(transformers, name)


def _find(name: str, file: str) -> Path | None:
    """Return the local path of one of the model's files, or None if it has no such file."""
    try:
        found = cached_file(name, file)
    except OSError:
        return None
    return Path(found) if found else None


@contextmanager
def _as_value_error() -> Iterator[None]:
    """Turn any error into a one-line ValueError, since damaged files raise many kinds."""
    try:
        yield
    except Exception as error:
        raise ValueError(_first_line(error)) from None


def _first_line(error: Exception) -> str:
    line = next(iter(str(error).strip().splitlines()), "")
    return line if isinstance(error, ValueError | OSError) else f"it cannot be loaded: {line}"
