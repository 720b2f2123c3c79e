"""Loads and saves a Hugging Face model together with the files beside its weights."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils import cached_file, logging

from ..integrations import transformers as _  # noqa: F401
from ..model.step_state import STEP
from ..utils.errors import located
from .companion_files import copy_companions
from .terminal import is_terminal

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")


class Pretrained:
    """A model from the Hub or a folder. Code from the model's repository is never run."""

    def __init__(self, name: str, dtype: torch.dtype | str, device: torch.device) -> None:
        with located(name):
            try:
                model, self.tokenizer = _load_model(name, dtype), _load_tokenizer(name)
            except Exception as error:  # damaged files raise many kinds
                raise ValueError(_first_line(error)) from None
        self.name, self.model = name, model.eval().to(device)

    def save(self, staging: Path, out: Path) -> None:
        """Write the model, and all that lay beside its weights, for the folder `out`."""
        try:
            self.model.save_pretrained(staging)
            # transformers saves an unpacked model's weights as readable by their owner only.
            for path in staging.glob("*.safetensors"):
                shutil.copymode(staging / "config.json", path)
            copy_companions(self.name, staging, out)
            for path in filter(Path.is_file, staging.rglob("*")):
                with open(path, "r+b") as file:
                    os.fsync(file.fileno())
        except (OSError, SafetensorError) as error:
            cause = error.__cause__ or error
            raise OSError(f"{out}: could not be written, and is left as it was: {cause}") from None


def weights_nbytes(name: str) -> int | None:
    """Return the size of the weight files of a folder, or of a model downloaded from the Hub."""
    config = _find(name, "config.json")
    for pattern in ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model*.bin"):
        if config and (files := list(config.parent.glob(pattern))):
            return sum(file.stat().st_size for file in files)
    return None


@contextmanager
def in_float32(model: Any) -> Iterator[None]:
    """Compute in float32, which is faster on a CPU. Tensors that were float32 before stay so."""

    def tensors() -> dict[str, torch.Tensor]:
        return dict([*model.named_parameters(), *model.named_buffers()])

    dtype, wide = (
        model.dtype,
        {n for n, tensor in tensors().items() if tensor.dtype is torch.float32},
    )
    model.float()
    yield
    values = {name: tensor.data for name, tensor in tensors().items() if name in wide}
    model.to(dtype)
    for name, tensor in tensors().items():
        tensor.data = values.get(name, tensor.data)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' warnings, and its progress bars unless stderr is a terminal."""
    with ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled() and not is_terminal():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def _load_model(name: str, dtype: torch.dtype | str) -> Any:
    """Load with the class that saved the model, so that its task head is loaded too."""
    if Path(name).is_file() or (Path(name).is_dir() and not _find(name, "config.json")):
        raise ValueError("it is not a folder with a config.json, as save_pretrained writes")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        if Path(name).is_dir():
            raise
        cause = _first_line(error)
        raise ValueError(f"no such folder, and the Hub download failed: {cause}") from None
    if hasattr(config, "quantization_config"):
        raise ValueError("it is compressed already; start from the original model")
    if not config.architectures:
        raise ValueError("its config.json names no architectures; add the model's class there")
    if not hasattr(transformers, cls := config.architectures[0]):
        raise ValueError(f"transformers has no {cls}; upgrade it, or compress the model in Python")
    model, found = getattr(transformers, cls).from_pretrained(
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
    return model


def _load_tokenizer(name: str) -> Any:
    """Return the model's tokenizer, or None if it has none."""
    if not any(_find(name, file) for file in _TOKENIZER_FILES):
        return None
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _find(name: str, file: str) -> Path | None:
    """Return the local path of one of the model's files, or None if it has no such file."""
    try:
        found = cached_file(name, file)
    except OSError:
        return None
    return Path(found) if found else None


def _first_line(error: Exception) -> str:
    line = next(iter(str(error).strip().splitlines()), "")
    return line if isinstance(error, ValueError | OSError) else f"it cannot be loaded: {line}"
