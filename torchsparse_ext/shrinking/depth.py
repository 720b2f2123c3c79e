"""Layer reduction: a stack of blocks keeps only some, and all that counted them is put right."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ..model.modules import first_names, walk
from ..utils.errors import located

# (first length, indices kept). It is how `save` knows what `load` must do to a fresh model.
_KEPT = "_layers_kept"

_DEPTHS = ("num_layers", "n_layers", "n_layer")
_CONFIG_DEPTHS = ("encoder_layers", "num_hidden_layers")
_DECODER_DEPTHS = ("decoder_layers", "num_decoder_layers")


def reduced_stacks(model: nn.Module) -> dict[str, dict[str, Any]]:
    return {
        name: {"of": kept[0], "kept": list(kept[1])}
        for module, name in first_names(model).items()
        if (kept := vars(module).get(_KEPT))
    }


def reduce_like_(model: nn.Module, stacks: Mapping[str, Mapping[str, Any]]) -> None:
    """Does what `reduced_stacks` found in another model, unless this one was built shallow."""
    for name, record in stacks.items():
        stack: Any = dict(walk(model)).get(name)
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
    modules = dict(walk(model))
    stack: Any = modules[name]
    blocks, (first_length, earlier) = list(stack), vars(stack).get(_KEPT, (len(stack), None))
    if earlier == tuple(layers):
        return  # a run that was loaded, and is now given its recipe again
    with located(name):
        if len(set(layers)) != len(layers) or not all(0 <= i < len(blocks) for i in layers):
            raise ValueError(
                f"it has layers 0 to {len(blocks) - 1}, each to be kept once at most; "
                f"found {list(layers)}"
            )
        if isinstance(stack, nn.ModuleList) and _parameter_names(
            blocks[layers[0]]
        ) != _parameter_names(blocks[0]):
            raise ValueError(
                f"layer 0 has parameters that layer {layers[0]} lacks; keep layer 0 as the first"
            )
    numbered = all(key.isdigit() for key in stack._modules)
    keys = list(stack._modules)
    stack._modules.clear()
    for place, index in enumerate(layers):
        stack.add_module(str(place) if numbered else keys[index], blocks[index])
        for module in blocks[index].modules():
            if type(vars(module).get("layer_idx")) is int:
                vars(module)["layer_idx"] = place
    kept = tuple(layers) if earlier is None else tuple(earlier[i] for i in layers)
    vars(stack)[_KEPT] = (first_length, kept)

    parts = name.split(".") if name else []
    ancestors = [modules[".".join(parts[:length])] for length in range(len(parts))]
    for parent in ancestors[-1:]:
        vars(parent).update({n: len(layers) for n in _DEPTHS if vars(parent).get(n) == len(blocks)})
    configs = {id(c): c for m in ancestors if (c := vars(m).get("config")) is not None}
    for place, config in enumerate(configs.values()):
        is_own = place == len(configs) - 1
        _replace_config(
            model, config, _shallower(config, len(blocks), layers, "decoder" in parts, is_own)
        )


def _parameter_names(block: nn.Module) -> list[str]:
    return [name for name, _ in block.named_parameters()]


def _shallower(config: Any, length: int, layers: Sequence[int], decoder: bool, is_own: bool) -> Any:
    """A copy of a Hugging Face config, since the teacher may have been built from the same one."""
    config = copy.copy(config)
    has_two_stacks = any(hasattr(config, name) for name in _DECODER_DEPTHS)
    names: tuple[str, ...] = _DECODER_DEPTHS if decoder and has_two_stacks else _CONFIG_DEPTHS
    if decoder and is_own and getattr(config, "is_decoder", False):
        names += ("num_layers",)  # T5's decoder has a config of its own
    for name in names:
        if getattr(config, name, None) == length:
            setattr(config, name, len(layers))
    if isinstance(types := vars(config).get("layer_types"), list) and len(types) == length:
        config.layer_types = [types[index] for index in layers]
    return config


def _replace_config(model: nn.Module, old: Any, new: Any) -> None:
    for module in model.modules():
        if vars(module).get("config") is old:
            vars(module)["config"] = new
