"""Layer reduction: drops blocks from a stack, and updates layer counts, indices and configs."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ..model.modules import first_names, unwrap
from ..utils.errors import located

# An attribute of a reduced stack: (original length, original indices kept). `save` records it.
_KEPT = "_layers_kept"

# The attributes that count layers: on a stack's parent, and in a Hugging Face config.
_DEPTHS = ("num_layers", "n_layers", "n_layer")
_CONFIG_DEPTHS = ("encoder_layers", "num_hidden_layers")
_DECODER_DEPTHS = ("decoder_layers", "num_decoder_layers")


def reduced_stacks(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Map the name of each reduced stack to its original length and the indices that it kept."""
    return {
        name: {"of": kept[0], "kept": list(kept[1])}
        for module, name in first_names(model).items()
        if (kept := vars(module).get(_KEPT))
    }


def reduce_like_(model: nn.Module, stacks: Mapping[str, Mapping[str, Any]]) -> None:
    """Repeat the reductions that `reduced_stacks` lists. A stack may be short already."""
    for name, record in stacks.items():
        stack = _modules_along(model, name)[-1]
        if not is_stack(stack) or len(stack) not in (record["of"], len(record["kept"])):
            raise ValueError(
                f"{name}: the file keeps {len(record['kept'])} of {record['of']} layers, and the "
                "model has no stack of either length here; build the model that it was saved from"
            )
        if len(stack) == record["of"]:
            keep_layers_(model, name, record["kept"])
        vars(stack)[_KEPT] = (record["of"], tuple(record["kept"]))


def is_stack(module: nn.Module | None) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential)


def keep_layers_(model: nn.Module, name: str, layers: Sequence[int]) -> None:
    """Keep only the blocks at the indices `layers`, in that order, in the stack called `name`."""
    *ancestors, stack = _modules_along(model, name)
    blocks, (original_length, earlier) = list(stack), vars(stack).get(_KEPT, (len(stack), None))
    if earlier == tuple(layers):
        return  # a resumed run applies its recipe again
    with located(name):
        if len(set(layers)) != len(layers) or not all(0 <= i < len(blocks) for i in layers):
            raise ValueError(
                f"it has layers 0 to {len(blocks) - 1}, each to be kept once at most; "
                f"found {list(layers)}"
            )
        old_first, new_first = (list(dict(blocks[i].named_parameters())) for i in (0, layers[0]))
        if isinstance(stack, nn.ModuleList) and new_first != old_first:
            raise ValueError(
                f"layer 0 has parameters that layer {layers[0]} lacks; keep layer 0 as the first"
            )
    keys = list(stack._modules)
    numbered = all(key.isdigit() for key in keys)
    stack._modules.clear()
    for position, index in enumerate(layers):
        stack.add_module(str(position) if numbered else keys[index], blocks[index])
        for module in blocks[index].modules():
            if type(vars(module).get("layer_idx")) is int:
                vars(module)["layer_idx"] = position
    kept = tuple(layers) if earlier is None else tuple(earlier[i] for i in layers)
    vars(stack)[_KEPT] = (original_length, kept)

    for parent in ancestors[-1:]:
        vars(parent).update({n: len(layers) for n in _DEPTHS if vars(parent).get(n) == len(blocks)})
    configs = {id(c): c for m in ancestors if (c := vars(m).get("config")) is not None}
    for place, config in enumerate(configs.values(), 1):
        names = _depth_attributes(config, "decoder" in name.split("."), place == len(configs))
        counts = [n for n in names if getattr(config, n, None) == len(blocks)]
        changes: dict[str, Any] = dict.fromkeys(counts, len(layers))
        if isinstance(types := vars(config).get("layer_types"), list) and len(types) == len(blocks):
            changes["layer_types"] = [types[index] for index in layers]
        if changes:
            _replace_config(model, config, changes)


def _modules_along(model: nn.Module, name: str) -> list[Any]:
    """Return the modules from `model` down to `name`. The last is None if that is missing."""
    path = [unwrap(model)]
    for part in name.split(".") if name else ():
        if (child := path[-1]._modules.get(part)) is None:
            return [*path, None]
        path.append(unwrap(child))
    return path


def _depth_attributes(config: Any, in_decoder: bool, is_innermost: bool) -> tuple[str, ...]:
    """Return the attributes of a Hugging Face config that may count the layers of a stack."""
    has_two_stacks = any(hasattr(config, name) for name in _DECODER_DEPTHS)
    names = _DECODER_DEPTHS if in_decoder and has_two_stacks else _CONFIG_DEPTHS
    if in_decoder and is_innermost and getattr(config, "is_decoder", False):
        return (*names, "num_layers")  # T5's decoder has a config of its own
    return names


def _replace_config(model: nn.Module, old: Any, changes: Mapping[str, Any]) -> None:
    """Give the model a changed copy of the config `old`, which its teacher may share."""
    new = copy.copy(old)
    for name, value in changes.items():
        setattr(new, name, value)
    for module in model.modules():
        if vars(module).get("config") is old:
            vars(module)["config"] = new
