"""Layer reduction: drops blocks from a stack, and updates layer counts, indices and configs."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ..model.modules import first_names, unwrap
from ..model.save_guard import NEEDS_ORIGINAL_CONFIG, needs_original_config
from ..utils.errors import located
from .layer_settings import LayerSettings, changed_copy, index_attributes

# An attribute of a reduced stack: (original length, original indices kept). `save` records it.
_KEPT = "_layers_kept"

# An attribute of a module above it: the settings of its config that reduction has changed, as they
# were before. The stack has it too, empty, unless it was loaded from a config that was short.
_ORIGINAL_SETTINGS = "_settings_before_reduction"

_DEPTHS = ("num_layers", "n_layers", "n_layer")  # the attributes of a parent that count layers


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
        settings = LayerSettings(ancestors, name, len(blocks), layers)
        # A loader cannot tell that the config of a stack of the same length is reordered already.
        is_reordered = len(layers) == original_length and any(
            isinstance(value, list | tuple) for value in settings.changes.values()
        )
        is_described = settings.is_exact and not (is_reordered and [*layers] != sorted(layers))
        if not is_described and earlier is not None and _ORIGINAL_SETTINGS not in vars(stack):
            raise ValueError(
                f"no config describes the layers {list(layers)} of this reduced model; keep "
                "layers of the original model instead"
            )
    numbering, keys = index_attributes(blocks), list(stack._modules)
    numbered = all(key.isdigit() for key in keys)
    stack._modules.clear()
    for position, index in enumerate(layers):
        stack.add_module(str(position) if numbered else keys[index], blocks[index])
        for module in blocks[index].modules():
            vars(module).update(
                {n: position for n in numbering if type(vars(module).get(n)) is int}
            )
    kept = tuple(layers) if earlier is None else tuple(earlier[i] for i in layers)
    vars(stack)[_KEPT] = (original_length, kept)

    for parent in ancestors[-1:]:
        vars(parent).update({n: len(layers) for n in _DEPTHS if vars(parent).get(n) == len(blocks)})
    for module, attributes in zip(ancestors, settings.attributes, strict=True):
        vars(module).update(attributes)
    _update_configs_(model, ancestors, settings)
    if earlier is None:
        vars(stack)[_ORIGINAL_SETTINGS] = {}
    if not is_described:
        vars(stack)[NEEDS_ORIGINAL_CONFIG] = True


def config_to_save(model: Any) -> Any:
    """Return the model's config, or the one from before reduction if no shorter one is exact."""
    if not needs_original_config(model):
        return model.config
    originals = {
        (id(module.config), name): value
        for module in model.modules()
        for name, value in vars(module).get(_ORIGINAL_SETTINGS, {}).items()
    }
    return changed_copy(model.config, originals)


def _update_configs_(model: nn.Module, ancestors: Sequence[Any], settings: LayerSettings) -> None:
    owners = {id(config): m for m in ancestors if (config := vars(m).get("config")) is not None}
    configs = [owner.config for owner in owners.values()]  # so that no id is used again
    for config in configs:
        owner = owners[id(config)]
        if changes := {n: v for (key, n), v in settings.changes.items() if key == id(config)}:
            before = {name: getattr(owner.config, name) for name in changes}
            vars(owner)[_ORIGINAL_SETTINGS] = before | vars(owner).get(_ORIGINAL_SETTINGS, {})
            _replace_config(model, owner.config, changes)


def _modules_along(model: nn.Module, name: str) -> list[Any]:
    """Return the modules from `model` down to `name`. The last is None if that is missing."""
    path = [unwrap(model)]
    for part in name.split(".") if name else ():
        if (child := path[-1]._modules.get(part)) is None:
            return [*path, None]
        path.append(unwrap(child))
    return path


def _replace_config(model: nn.Module, old: Any, changes: Mapping[str, Any]) -> None:
    """Give the model a changed copy of the config `old`, which its teacher may share.

    A config that holds it as a part is replaced in turn.
    """
    new = copy.copy(old)
    for name, value in changes.items():
        setattr(new, name, value)
    for module in model.modules():
        if vars(module).get("config") is old:
            vars(module)["config"] = new
    for module in model.modules():
        outer = getattr(vars(module).get("config"), "__dict__", {})
        if parts := {name: new for name, part in outer.items() if part is old}:
            _replace_config(model, module.config, parts)
