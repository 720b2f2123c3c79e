"""Loads and saves a Hugging Face model together with the files beside its weights."""

import copy
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers.utils import cached_file, logging

from ..integrations import transformers as _  # noqa: F401
from ..model.step_state import STEP
from ..utils.errors import located
from ..utils.paging import is_paging, paged_copy
from .companion_files import copy_companions
from .streaming import BlockMover, load_paged, stored_dtype
from .terminal import is_terminal

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SHARD_NBYTES = 2 * 10**9

# From this size of checkpoint, its weights stay in files. A smaller one is timed beside the result.
PAGED_FROM = 9 * 10**8


class Pretrained:
    """A model on the Hub or in a folder. Code from the model's repository is never run."""

    def __init__(self, name: str, *, may_be_compressed: bool = False) -> None:
        self.name = name
        with self._reading():
            self.config, self.cls = _read_config(name)
            self.is_compressed = hasattr(self.config, "quantization_config")
            if self.is_compressed and not may_be_compressed:
                raise ValueError("it is compressed already; start from the original model")
            self.tokenizer = _load_tokenizer(name)
            self.files = _weight_files(name)

    @property
    def file_nbytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def is_large(self) -> bool:
        return self.file_nbytes >= PAGED_FROM

    @cached_property
    def image_processor(self) -> Any:
        # The name in `transformers` itself insists on torchvision, which the class does not need.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return self._processor(AutoImageProcessor)

    @cached_property
    def feature_extractor(self) -> Any:
        return self._processor(transformers.AutoFeatureExtractor)

    def load(self, dtype: torch.dtype | None, device: torch.device) -> Any:
        """Return a new copy, by default in the model's own dtype. Inside `paging`, it is paged."""
        is_paged = is_paging() and not self.is_compressed
        with self._reading():
            model = self._load(dtype, is_paged).eval()
        model.register_forward_pre_hook(partial(_convert_inputs, device), with_kwargs=True)
        if is_paged:
            if device.type != "cpu":
                BlockMover(model, device)
            return model
        for tensor in model.parameters():  # a product's rounding depends on their alignment
            tensor.data = paged_copy(tensor.data)
        return model.to(device)

    def save(self, model: Any, staging: Path, out: Path) -> None:
        """Write the model, and all that lay beside its weights, for the folder `out`."""
        try:
            model.save_pretrained(staging, max_shard_size=_SHARD_NBYTES)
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

    def _load(self, dtype: torch.dtype | None, is_paged: bool) -> Any:
        options = {
            "dtype": dtype or "auto",
            "output_loading_info": True,
            "trust_remote_code": False,
        }
        if is_paged:
            options["dtype"] = dtype or self.config.dtype or stored_dtype(self.files[0])
            model, found = load_paged(self.cls, copy.deepcopy(self.config), self.files, **options)
            if model.can_generate():
                model.generation_config = _generation_config(self.name)
        else:
            model, found = self.cls.from_pretrained(self.name, **options)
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

    def _processor(self, loader: Any) -> Any:
        if not any(_find(self.name, file) for file in _PROCESSOR_FILES):
            return None
        with self._reading():
            return loader.from_pretrained(self.name, trust_remote_code=False)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with located(self.name):
            try:
                yield
            except Exception as error:  # damaged files raise many kinds
                raise ValueError(_first_line(error)) from None


def _convert_inputs(device: torch.device, model: Any, args: Any, kwargs: Any) -> Any:
    """A hook that lets one batch serve copies of a model in any dtype and on any device."""

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(device, model.dtype if tensor.is_floating_point() else tensor.dtype)

    return args, {k: convert(v) if isinstance(v, Tensor) else v for k, v in kwargs.items()}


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


def _read_config(name: str) -> tuple[Any, Any]:
    """Return the config, and the class that saved the model, which has its task head too."""
    if Path(name).is_file() or (Path(name).is_dir() and not _find(name, "config.json")):
        raise ValueError("it is not a folder with a config.json, as save_pretrained writes")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        if Path(name).is_dir():
            raise
        cause = _first_line(error)
        raise ValueError(f"no such folder, and the Hub download failed: {cause}") from None
    if not config.architectures:
        raise ValueError("its config.json names no architectures; add the model's class there")
    if not hasattr(transformers, cls := config.architectures[0]):
        raise ValueError(f"transformers has no {cls}; upgrade it, or compress the model in Python")
    return config, getattr(transformers, cls)


def _generation_config(name: str) -> Any:
    """Read it as `from_pretrained` does. An old checkpoint keeps it in its config.json."""
    read = partial(transformers.GenerationConfig.from_pretrained, name)
    if _find(name, "generation_config.json"):
        return read()
    return read(config_file_name="config.json", _from_model_config=True)


def _weight_files(name: str) -> list[Path]:
    """Return the files that Transformers would load, downloading them if need be."""
    for file in _WEIGHT_FILES:
        if found := _find(name, file):
            return [found]
        if index := _find(name, f"{file}.index.json"):
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return [Path(cached_file(name, shard)) for shard in shards]
    return []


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
