"""What the formats need of a Transformers model: its tensors by name, and the files beside it."""

import copy
import inspect
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint.companions import COMPANIONS, TOKENIZER_FILES
from ..checkpoint.folders import CONFIG_NAME
from ..model.modules import is_pretrained, prefix_of, walk
from ..model.save_guard import needs_original_config
from ..nn import PackedLayer
from ..nn.kinds.attention import is_attention
from ..nn.weight_norm import FOLDED
from ..utils.errors import and_more
from .weights import Weight

_MERGE = "for an adapter, unpack() the model, merge it and compress() again"


def named_tensors(model: nn.Module, weights: list[Weight]) -> dict[str, Tensor | Weight]:
    """Return the state dict that the plain model would have, with packed weights left packed."""
    found = dict[str, Tensor | Weight](_plain_tensors(model))
    for weight in weights:
        found |= {_key_of(model, name): weight for name in weight.layers}
    return found


def _plain_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, module in walk(model):
        left_out = {*module._non_persistent_buffers_set}
        if isinstance(module, PackedLayer):
            left_out |= {"weight", "device_marker"}
        for key, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and key not in left_out:
                yield prefix_of(name) + key, tensor


def _key_of(model: nn.Module, name: str) -> str:
    """Return the key of a layer's weight. A projection or a stack took that from its parent."""
    parent, _, own = name.rpartition(".")
    emptied = model.get_submodule(parent)._parameters
    for key in (f"{own}_weight", own.removesuffix("_layer")):
        if key in emptied:
            return prefix_of(parent) + key
    return f"{prefix_of(name)}weight"


def check_pretrained(model: Any, weights: list[Weight], format: str) -> Any:
    """Return what the config builds, on the meta device. Raise unless that is this model."""
    if not is_pretrained(model):
        raise ValueError(
            f"{format} holds models of Transformers, and {type(model).__name__} is not one; "
            f"export to 'onnx', or {_MERGE}."
        )
    if needs_original_config(model):
        raise ValueError(
            f"No config describes the layers that this {type(model).__name__} has kept; export "
            "it to 'onnx'."
        )
    if normed := [weight.name for weight in weights if FOLDED in vars(weight.layer)]:
        raise ValueError(
            f"{normed[0]}{and_more(normed)}: {format} cannot hold a packed layer that had weight "
            "normalization; exclude it, or export to 'onnx'."
        )
    with torch.device("meta"):
        built = type(model)(copy.deepcopy(model.config))
    expected = {key: tensor.shape for key, tensor in _plain_tensors(built)}
    found = {
        key: tensor.layer.weight_shape if isinstance(tensor, Weight) else tensor.shape
        for key, tensor in named_tensors(model, weights).items()
    }
    if odd := sorted(found.keys() - expected.keys()) or sorted(expected.keys() - found.keys()):
        raise ValueError(
            f"{odd[0]}{and_more(odd)}: the model and its config disagree on whether it exists, and "
            f"{format} is read by the config; export to 'onnx', or {_MERGE}."
        )
    if resized := [key for key, shape in found.items() if shape != expected[key]]:
        raise ValueError(
            f"{resized[0]}{and_more(resized)}: it is {list(found[resized[0]])}, and {format} is "
            f"read by the config, which says {list(expected[resized[0]])}; if all blocks were "
            "shrunk alike, put the new size in model.config, or else export to 'onnx'."
        )
    modules = dict(walk(model))
    for name, module in walk(built):
        own = _plain_class(modules[name]) if name in modules else nn.Identity
        if own.forward is not type(module).forward and not is_attention(module):
            raise ValueError(
                f"{name}: it is a {own.__name__}, and {format} is read by the config, which says "
                f"{type(module).__name__}; export to 'onnx'."
            )
        if hasattr(module, "rope_type") and not _rotates_alike(modules[name], module):
            raise ValueError(
                f"{name}: its frequencies are not those of the config, by which {format} is read; "
                "pass rope_parameters to from_pretrained(), and do not change them afterwards."
            )
    return built


def _rotates_alike(own: nn.Module, on_meta: Any) -> bool:
    """Return whether a rotary embedding has its config's frequencies, to bfloat16's precision."""
    if list(inspect.signature(type(on_meta)).parameters) not in (["config"], ["config", "device"]):
        return True  # the config alone does not build it
    if any(kind in str(own.rope_type) for kind in ("dynamic", "longrope")):
        return True  # its frequencies follow the length of the last input
    with torch.device("cpu"):
        expected = dict(type(on_meta)(on_meta.config).named_buffers())
    return all(
        key not in expected or torch.allclose(found.cpu().float(), expected[key], 2**-7, 2**-24)
        for key, found in own.named_buffers()
        if key.endswith("inv_freq") and "original" not in key
    )


def _plain_class(module: nn.Module) -> Any:
    """Return the class that a module had before it was packed or fused."""
    return getattr(module, "plain_class", None) or getattr(module, "own_class", type(module))


def source_folder(model: Any) -> Path | None:
    """Return the folder with the tokenizer and the like of the model that this was loaded from."""
    from huggingface_hub import snapshot_download

    if not (name := model.name_or_path):
        return None
    if Path(name).is_dir():
        return Path(name)
    patterns = [pattern + tail for pattern in COMPANIONS for tail in ("", "/*")]
    # The commit that the weights came from, unless the user has named another repository since.
    revision = model.config._commit_hash if model.config.name_or_path == name else None
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError):  # such as a folder that has been moved since
        return None


def why_no_tokenizer(model: Any, folder: Path | None) -> str | None:
    """Return why the model's tokenizer is not in its `source_folder`, or None if it is."""
    if folder is not None and any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES):
        return None
    return (
        f"No tokenizer was found at model.name_or_path, {str(model.name_or_path)!r}; save one "
        "there, or set that to a folder or a name on the Hub that has it."
    )


def why_tokenizer_is_stale(model: Any, folder: Path | None) -> str | None:
    """Return a warning if the embedding has grown since the model was loaded from `folder`."""
    if folder is None or not (folder / CONFIG_NAME).is_file():
        return None
    saved = json.loads((folder / CONFIG_NAME).read_bytes())
    before = (saved.get("text_config") or saved).get("vocab_size")
    now = getattr(model.config.get_text_config(), "vocab_size", None)
    if not (before and now) or now <= before:
        return None
    return (
        f"The vocabulary has grown from {before:,} to {now:,}, but the tokenizer comes from "
        f"{str(model.name_or_path)!r}. If that lacks the new tokens, save yours to a new folder, "
        "and set model.name_or_path to it."
    )


def companions_in(folder: Path) -> list[str]:
    """Return the names of the tokenizer's, the processors' and the pooling's files in a folder."""
    return sorted({path.name for pattern in COMPANIONS for path in folder.glob(pattern)})


def copy_companions(source: Path, folder: Path) -> None:
    for name in companions_in(source):
        if (source / name).is_dir():
            shutil.copytree(source / name, folder / name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(source / name, folder / name)


def save_configs(model: Any, folder: Path, **fields: Any) -> None:
    """Write the config, with `fields` added, and any settings for generation."""
    config = copy.deepcopy(model.config)
    config.update({"architectures": [type(model).__name__], **fields})
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
