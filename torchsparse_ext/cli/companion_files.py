"""The files beside a model's weights: its tokenizer, processors, pooling, code and the rest."""

import os
import shutil
from fnmatch import fnmatch
from pathlib import Path

from ..checkpoint.companions import COMPANIONS
from ..checkpoint.folders import CONFIG_NAME

RECIPE_NAME = "compression_recipe.yaml"

# Paths that are not carried over: the weights in any format, and what training left.
_LEFT_BEHIND = (
    *(CONFIG_NAME, RECIPE_NAME, ".*", "*/.*", "*__pycache__/*"),
    *("model.safetensors*", "model.*.safetensors", "model-*.safetensors", "consolidated*"),
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "*.ckpt*", "*.nemo"),
    *("*.onnx*", "*.gguf", "*.tflite", "onnx/*", "openvino*", "coreml/*", "original/*"),
    *(
        "checkpoint-*/*",
        "runs/*",
        "optimizer.*",
        "scheduler.pt",
        "rng_state*",
        "trainer_state.json",
    ),
)
# Names that a loader would take for part of whatever model is in their folder.
_LOADED_WITH_A_MODEL = (*COMPANIONS, "generation_config.json", "adapter_config.json", RECIPE_NAME)


def copy_companions(model: str, staging: Path, out: Path) -> None:
    """Copy them unchanged, from a folder or the Hub. `out` may lie inside that folder."""
    if Path(model).is_dir():
        source = Path(model)
    else:
        from huggingface_hub import snapshot_download

        source = Path(snapshot_download(model, ignore_patterns=list(_LEFT_BEHIND)))
    _copy_folder(source, staging, source, out)


def _copy_folder(folder: Path, target: Path, source: Path, out: Path) -> None:
    target.mkdir(exist_ok=True)
    for path in folder.iterdir():
        if _stays(path, source, out):
            continue
        if path.is_dir():
            _copy_folder(path, target / path.name, source, out)
        else:
            shutil.copyfile(path, target / path.name)


def _stays(path: Path, source: Path, out: Path) -> bool:
    name = path.relative_to(source).as_posix() + "/" * path.is_dir()
    is_result = path.is_dir() and out.resolve().is_relative_to(path.resolve())
    return is_result or _is_packed(path) or any(fnmatch(name, p) for p in _LEFT_BEHIND)


def _is_packed(folder: Path) -> bool:
    """Return whether it is the result of an earlier run."""
    return (
        config := folder / CONFIG_NAME
    ).is_file() and b'"torchsparse_ext"' in config.read_bytes()


def companions_in(folder: Path) -> list[str]:
    """Return the names in a folder that must go with the model that is there."""
    names = os.listdir(folder) if folder.is_dir() else []
    return [name for name in names if any(fnmatch(name, p) for p in _LOADED_WITH_A_MODEL)]
