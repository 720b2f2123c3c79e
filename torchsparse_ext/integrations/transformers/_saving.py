"""`save_pretrained` for packed and shrunk models: `save`'s file in shards, with a config."""

import inspect
import json
import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

from ...checkpoint.folders import CONFIG_NAME, move_in, staging_folder
from ...checkpoint.saving import serialize
from ...model.save_guard import has_packed_layers, needs_original_config
from ...nn import SparseLayer
from ...shrinking.depth import config_to_save
from ...shrinking.width import resized_modules
from ...utils.errors import located
from ...utils.module_attributes import shallow_copy
from .. import _internals
from ._quantizer import CONFIG_FIELDS, Config, Quantizer, unmark_

# For a model in training. Trainer resumes by passing each file to `load_state_dict`, so the keys
# must be the model's own, and a weight must be in the same file as its mask or it is ranked afresh.
_RESUMABLE = {"save_original_format": False, "max_shard_size": sys.maxsize}


def install() -> None:
    _internals.wrap_save_pretrained(PreTrainedModel, _save_pretrained)


def _save_pretrained(plain: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    unmark_(model.config)
    options = dict(inspect.signature(partial(plain, model)).bind(*args, **kwargs).arguments)
    options |= options.pop("kwargs", {})
    if _internals.saves_only_adapter(model):
        return plain(model, **options)
    is_training = any(isinstance(module, SparseLayer) for module in model.modules())
    is_reshaped = resized_modules(model) or needs_original_config(model)
    if has_packed_layers(model) or (is_reshaped and not is_training):
        return _save(plain, model, **options)
    return plain(model, **(_RESUMABLE if is_training else {}) | options)


class _Writer(Quantizer):
    """Hands `save_pretrained` the tensors and the manifest to write."""

    def __init__(self, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        _internals.require(HfQuantizer, "get_state_dict_and_metadata")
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
    """Write all files to a temporary folder first, and only then replace the existing ones."""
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
        vars(marked)["config"] = config_to_save(model)
    if folder.is_file():
        raise NotADirectoryError(f"{folder}: is a file; name a folder.")
    options["save_original_format"] = False  # the manifest uses the modules' present names
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with staging_folder(folder) as staging:
            plain(marked, staging, **options)
            if (config := staging / CONFIG_NAME).exists():  # else another process saves
                fields = json.loads(config.read_bytes()) | CONFIG_FIELDS
                config.write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")
                _flush(staging, folder)
                move_in(staging, folder, options.get("variant"))
    except (OSError, SafetensorError) as error:
        raise OSError(f"{folder}: could not be written: {error}") from error


def _flush(staging: Path, folder: Path) -> None:
    """Force each file to disk, and give it the permissions of the one that it will replace.

    A new file gets the config's, since safetensors may make its files private, whatever the umask.
    """
    for path in sorted(staging.iterdir(), key=lambda path: path.name == CONFIG_NAME):
        with open(path, "r+b") as file:
            os.fsync(file.fileno())
        earlier = folder / path.name
        shutil.copymode(earlier if earlier.is_file() else staging / CONFIG_NAME, path)
