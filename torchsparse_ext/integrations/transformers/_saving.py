"""`save_pretrained` for packed and shrunk models: the file of `save`, in shards, with a config."""

import functools
import inspect
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...checkpoint.saving import serialize
from ...model.save_guard import has_packed_layers
from ...nn import SparseLayer
from ...shrinking.width import resized_modules
from ...utils.errors import located
from ...utils.module_attributes import shallow_copy
from ._quantizer import CONFIG_FIELDS, Config, Quantizer, unmark_

_CONFIG_NAME = "config.json"

# Trainer resumes by giving each file to `load_state_dict`. Keys must then be the model's own, and a
# weight must come with its mask, or it is taken for a dense one and ranked afresh.
_RESUMABLE = {"save_original_format": False, "max_shard_size": sys.maxsize}


def install() -> None:
    """transformers has a hook for saving, but only on models that it loaded as quantized."""
    plain = PreTrainedModel.save_pretrained

    @functools.wraps(plain)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        unmark_(self.config)
        options = dict(inspect.signature(plain).bind(self, *args, **kwargs).arguments)
        options |= options.pop("kwargs", {})
        del options["self"]
        if getattr(self, "_hf_peft_config_loaded", False):  # only its adapter gets saved
            return plain(self, **options)
        is_training = any(isinstance(module, SparseLayer) for module in self.modules())
        if has_packed_layers(self) or (not is_training and resized_modules(self)):
            return _save(plain, self, **options)
        return plain(self, **(_RESUMABLE if is_training else {}) | options)

    PreTrainedModel.save_pretrained = save_pretrained


class _Writer(Quantizer):
    def __init__(self, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        super().__init__(Config())
        self._tensors, self._metadata = tensors, metadata

    def get_state_dict_and_metadata(self, *_: Any, **__: Any) -> tuple[dict, dict]:
        return self._tensors, self._metadata


def _save(
    plain: Callable[..., Any],
    model: nn.Module,
    save_directory: str | os.PathLike[str],
    state_dict: dict[str, Any] | None = None,
    **options: Any,
) -> None:
    """Everything is written beside the folder's files before any of them is replaced."""
    folder = Path(save_directory)
    with located(str(folder)):
        if options.get("push_to_hub"):
            raise ValueError("call push_to_hub() on a compressed model, not push_to_hub=True")
        if options.get("distributed_checkpoint"):
            raise ValueError("a compressed model cannot be saved with distributed_checkpoint=True")
        if getattr(model, "hf_quantizer", None) is not None:
            raise ValueError("another method has quantized this model too; save a model with one")
        marked = shallow_copy(model)  # other threads may be saving the model itself
        vars(marked)["hf_quantizer"] = _Writer(*serialize(model, state_dict))
    if folder.is_file():
        raise NotADirectoryError(f"{folder}: is a file; name a folder.")
    options["save_original_format"] = False  # the manifest speaks of the modules as they are named
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=".tmp", dir=folder) as staging:
            plain(marked, staging, **options)
            if (config := Path(staging, _CONFIG_NAME)).exists():  # else another process saves
                fields = json.loads(config.read_bytes()) | CONFIG_FIELDS
                config.write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")
                _move_in(Path(staging), folder, options.get("variant"))
    except (OSError, SafetensorError) as error:
        raise OSError(f"{folder}: could not be written: {error}") from error


def _move_in(staging: Path, folder: Path, variant: str | None) -> None:
    """The config goes first and the index last: cut short, the folder is refused, not misread."""
    names = sorted(os.listdir(staging), key=lambda name: (name != _CONFIG_NAME, ".index." in name))
    for name in names:
        with open(staging / name, "r+b") as file:
            os.fsync(file.fileno())
    for name in reversed(names):  # safetensors may make its files private, whatever the umask
        earlier = folder / name
        shutil.copymode(earlier if earlier.is_file() else staging / _CONFIG_NAME, staging / name)
    if ".index." in names[-1]:  # the earlier one would list old shards and new as one model
        (folder / names[-1]).unlink(missing_ok=True)
    for name in names:
        (staging / name).replace(folder / name)
    # transformers prefers an earlier model.safetensors to a newer index.
    tag = re.escape(f".{variant}" if variant else "")
    weights = rf"model{tag}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{tag}\.json"
    for path in folder.iterdir():
        if path.name not in names and re.fullmatch(weights, path.name):
            path.unlink()
