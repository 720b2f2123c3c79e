"""Writes a model to one safetensors file."""

import os
import secrets
from collections.abc import Mapping
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import save as to_bytes
from safetensors.torch import save_file
from torch import Tensor, nn

from ..distributed.fsdp import gather_state, has_shards, ranks_of, resharded
from ..model.modules import first_names, plain_key, prefix_of, unwrap
from ..model.rescaling import undo_rescaling_
from ..model.ties import Tie, find_ties
from ..nn import PackedLayer
from ..nn.packed_state import DESCRIPTION_KEY, INPUT_KEY
from ..nn.sparse import TRANSFORMS, check_finite
from ..quantization import GRIDS
from ..shrinking.depth import reduced_stacks
from ..shrinking.width import resized_modules
from ..utils.errors import located
from .contents import METADATA_KEY, header_text
from .limits import check_shape


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Save a packed, plain or still training model. Any file at `path` is replaced atomically.

    For a sharded model, all ranks call this, and the first rank writes.
    """
    if not has_shards(unwrap(model)):
        return _save(model, path, None)
    ranks = ranks_of(model)
    with resharded(model):
        state = gather_state(model, keep=ranks.is_first)
        with ranks.together():
            if ranks.is_first:
                _save(model, path, state)


def _save(model: nn.Module, path: str | os.PathLike[str], state: Mapping[str, Any] | None) -> None:
    with located(os.fspath(path)):
        tensors, metadata = serialize(model, state)
        write_atomically(Path(path), tensors, metadata)


def serialize(
    model: nn.Module, state_dict: Mapping[str, Any] | None = None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and metadata to save. `state_dict`, if given, replaces the model's own."""
    from .manifest import FORMAT_VERSION, Manifest  # pydantic is slow to import

    named = [*model.named_parameters(), *model.named_buffers()]
    if lazy := [name for name, tensor in named if nn.parameter.is_lazy(tensor)]:
        raise ValueError(f"{lazy[0]} has no values yet; run the model once before saving it")
    if state_dict is None:
        undo_rescaling_(model)
    own = model.state_dict() if state_dict is None else state_dict
    state = {plain_key(model, key): value for key, value in own.items()}
    layers, names = [], first_names(model)
    for tie in find_ties(model):
        with located(tie.name):
            if isinstance(tie.layers[0], PackedLayer):
                layers.append({"kinds": tie.kinds, **_packed_entry(tie, state)})
            elif tie.is_training:
                layers.append({"kinds": tie.kinds, **_training_entry(tie, state, names)})
    tensors, aliases = _stored_once(state)
    fields = {"format_version": FORMAT_VERSION, "layers": layers, "aliases": aliases}
    fields |= {"stacks": reduced_stacks(model), "resized": resized_modules(model)}
    return tensors, {METADATA_KEY: Manifest.model_validate(fields).to_text()}


def _packed_entry(tie: Tie, state: dict[str, Any]) -> dict[str, Any]:
    """Return a packed weight's manifest entry, and remove from `state` what that repeats."""
    first, prefix, inputs = cast(PackedLayer, tie.layers[0]), prefix_of(tie.name), {}
    if first.packed_weight.dtype is torch.float64:
        raise ValueError("a file holds no packed layer in float64; call .float() on the model")
    if prefix + DESCRIPTION_KEY not in state:
        raise ValueError("the state dict lacks its packed weight; pass a whole one")
    if (values := state.get(f"{prefix}weight_values")) is not None and len(values):
        check_finite(values)
    for name, layer in tie.members.items():
        for key in (DESCRIPTION_KEY, INPUT_KEY):
            state.pop(prefix_of(name) + key, None)
        if (input_grid := cast(PackedLayer, layer).activation_quantizer) is not None:
            GRIDS.check_saveable(input_grid.grid)
            inputs[name] = input_grid.to_json()
    return {"packed": first.description.to_json(), "inputs": inputs}


def _training_entry(
    tie: Tie, state: dict[str, Any], names: Mapping[nn.Module, str]
) -> dict[str, Any]:
    """Return the manifest entry of a weight in training, and put its transforms in `state`.

    A weight's transforms go under its first layer, as their owner may be outside the saved module.
    """
    if tie.obstacle:
        raise ValueError(f"the file could not be loaded again, as {tie.obstacle}")
    entry: dict[str, Any] = {"activation_quantizers": {}}
    for (name, layer), slot in product(tie.members.items(), TRANSFORMS):
        if (transform := getattr(layer, slot)) is None:
            continue
        if slot == "input_pruning" and transform.side == "outputs":  # the layer before saves it
            if transform not in names:
                raise ValueError("it shrinks with a layer outside this module; save the model")
            continue
        prefix, own = f"{prefix_of(name)}{slot}.", transform.state_dict()
        given = {key: state.pop(prefix + key) for key in own if prefix + key in state}
        if slot != "activation_quantizer" and layer is not tie.layers[0]:
            continue
        if not transform.is_meta:
            transform.check_state(own)
        settings, tensors = transform.serialize(names)
        state |= {prefix + key: given.get(key, tensor) for key, tensor in tensors.items()}
        if slot != "activation_quantizer":
            entry[slot] = settings
        elif settings is not None:
            entry["activation_quantizers"][names[layer]] = settings
    return entry


def _stored_once(state: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return contiguous CPU tensors that share no memory, and the keys that are aliases of them."""
    tensors, aliases, storages = {}, {}, set()
    first_keys: dict[tuple[Any, ...], str] = {}
    for key, value in state.items():
        _check_storable(key, value)
        tensor = value.resolve_conj().resolve_neg()  # safetensors writes the memory as it is
        storage = (value.device, value.untyped_storage().data_ptr())
        view = (storage, value.storage_offset(), value.shape, value.stride(), value.dtype)
        if tensor is value and first_keys.setdefault(view, key) != key:
            aliases[key] = first_keys[view]
        else:
            tensors[key] = tensor.detach().to("cpu", copy=storage in storages).contiguous()
            storages.add(storage)
    return tensors, aliases


def _check_storable(key: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{key} is a {type(tensor).__name__}, and only tensors can be saved")
    if tensor.is_meta:
        raise ValueError(f"{key} is on the meta device, so it has no values to save")
    if tensor.layout is not torch.strided or tensor.is_nested or not _is_storable(tensor.dtype):
        raise ValueError(
            f"safetensors cannot hold {key} ({tensor.layout}, {tensor.dtype}); convert it, or "
            "register it with persistent=False"
        )
    check_shape(key, tensor.shape)


@cache
def _is_storable(dtype: torch.dtype) -> bool:
    """Return whether the installed release of safetensors can store `dtype`."""
    try:
        return bool(to_bytes({"": torch.empty(1, dtype=dtype, device="cpu")}))
    except (KeyError, RuntimeError, SafetensorError):
        return False


def write_atomically(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    target = path.resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path}: is a folder; name a file, such as model.safetensors.")
    if target.exists() and not target.is_file():
        raise OSError(f"{path}: is a pipe or a device, which saving would replace; name a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path}: the folder {target.parent} does not exist; create it.")
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        temporary.touch()
        mode = (target if target.exists() else temporary).stat().st_mode
        save_file(tensors, temporary, metadata)
        header_text(temporary)
        temporary.chmod(mode)  # safetensors may make its files private
        with open(temporary, "r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    except (OSError, SafetensorError) as error:
        raise OSError(f"{path}: could not be written, and is left as it was: {error}") from error
    finally:
        temporary.unlink(missing_ok=True)
