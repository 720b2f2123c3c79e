"""Writes a model to one safetensors file."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from ..errors import located
from ..nn import PackedLayer, SparseLayer
from ..nn.kinds import CompressedLayer
from ..nn.packed import DESCRIPTION_KEY, STATE_KEYS
from ..survey import Tie, plain_key, survey


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Saves a packed, plain or still training model. Any file at `path` is replaced atomically."""
    from .manifest import Layer, Manifest  # pydantic is slower to import than this whole package

    ties = [tie for tie in survey(model) if isinstance(tie.layers[0], CompressedLayer)]
    layers = [Layer(**_describe(tie)) for tie in ties]
    state = {plain_key(model, key): value for key, value in model.state_dict().items()}
    for tie in ties:
        if isinstance(tie.layers[0], PackedLayer):
            _drop_what_the_manifest_holds(state, tie)
    with located(os.fspath(path)):
        tensors, aliases = _stored_once(state)
    _write_atomically(Path(path), tensors, Manifest(layers=layers, aliases=aliases).to_metadata())


def prefix_of(name: str) -> str:
    return f"{name}." if name else ""


def _describe(tie: Tie) -> dict[str, Any]:
    layer = tie.layers[0]
    entry: dict[str, Any] = {"kinds": tie.kinds}
    if isinstance(layer, PackedLayer):
        entry["packed"] = layer.description.to_json()
    elif isinstance(layer, SparseLayer):
        if layer.pruning is not None:
            entry["pruning"] = layer.pruning.settings() | {"pool": layer.pruning.pool}
        if layer.quantization is not None:
            entry["quantization"] = layer.quantization.settings()
    return entry


def _drop_what_the_manifest_holds(state: dict[str, Any], tie: Tie) -> None:
    """The description, and the copies that a module with several names puts under the others."""
    for name in tie.members:
        for key in [DESCRIPTION_KEY] if name == tie.name else STATE_KEYS:
            state.pop(prefix_of(name) + key, None)


def _stored_once(state: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Contiguous CPU tensors that share no memory, and the keys that only repeat one of them."""
    tensors, aliases, storages = {}, {}, set()
    first_keys: dict[tuple[Any, ...], str] = {}
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{key} is a {type(tensor).__name__}, and only tensors can be saved")
        if tensor.is_meta:
            raise ValueError(f"{key} is on the meta device, so it has no values to save")
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        view = (storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        if first_keys.setdefault(view, key) != key:
            aliases[key] = first_keys[view]
        else:
            tensors[key] = tensor.to("cpu", copy=storage in storages).contiguous()
            storages.add(storage)
    return tensors, aliases


def _write_atomically(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    target = path.resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path}: is a folder; name a file, such as model.safetensors.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path}: the folder {target.parent} does not exist; create it.")
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        temporary.touch()
        mode = (target if target.exists() else temporary).stat().st_mode
        save_file(tensors, temporary, metadata)
        temporary.chmod(mode)  # safetensors may make its files private
        with open(temporary, "r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    except (OSError, SafetensorError) as error:
        raise OSError(f"{path}: could not be written, and is left as it was: {error}") from error
    finally:
        temporary.unlink(missing_ok=True)
