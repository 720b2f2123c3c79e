"""The API of `torch.ao.pruning.sparsifier.utils`, and `adopt_masks` for torch's pruning masks."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.ao.pruning.sparsifier import utils
from torch.ao.pruning.sparsifier.utils import (
    fqn_to_module,
    get_arg_info_from_tensor_fqn,
    module_contains_param,
    module_to_fqn,
)
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations
from torch.nn.utils.prune import BasePruningMethod

from ..model.modules import first_names, prefix_of, walk
from ..model.rollback import rolled_back_on_error
from ..model.ties import Tie, find_ties
from ..nn.convert import add_transform, update_fused_paths
from ..nn.kind import Kind, kind_of
from ..nn.projection import PROJECTIONS
from ..pruning import Magnitude, Pruning
from ..pruning.patterns import Unstructured
from ..utils.errors import located, warn
from ..utils.module_attributes import remove_attributes
from ._checks import checked_matrix

__all__ = [
    "FakeSparsity",
    "adopt_masks",
    "fqn_to_module",
    "get_arg_info_from_tensor_fqn",
    "module_contains_param",
    "module_to_fqn",
    "swap_module",
]

Model = TypeVar("Model", bound=nn.Module)


class _StandsForTorchs(type):
    """Makes `isinstance(x, FakeSparsity)` accept torch's class, which its sparsifiers apply."""

    def __instancecheck__(cls, instance: Any) -> bool:
        if cls is FakeSparsity:
            return isinstance(instance, utils.FakeSparsity)
        return super().__instancecheck__(instance)


class FakeSparsity(utils.FakeSparsity, metaclass=_StandsForTorchs):
    """torch's parametrization, with its mask in the state dict. Loading does not require it."""

    state_dict = nn.Module.state_dict

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict.setdefault(f"{prefix}mask", self.mask)
        super()._load_from_state_dict(state_dict, prefix, *args)


def swap_module(mod: nn.Module, mapping: Mapping[type[nn.Module], Any]) -> nn.Module:
    """Return `mapping[type(mod)].from_dense(mod)`, with the forward hooks of `mod` copied over."""
    if (cls := mapping.get(type_before_parametrizations(mod))) is None:
        return mod
    devices = {tensor.device for tensor in (*mod.parameters(), *mod.buffers())}
    if len(devices) > 1:
        raise AssertionError(
            f"swap_module needs a module on one device, found {sorted(map(str, devices))}."
        )
    new: nn.Module = cls.from_dense(mod)
    # This library's `from_dense` has already copied the hooks, under the same keys.
    for key, hook in list(mod._forward_pre_hooks.items()):
        if key not in new._forward_pre_hooks:
            with_kwargs = key in mod._forward_pre_hooks_with_kwargs
            new.register_forward_pre_hook(hook, with_kwargs=with_kwargs)
    for key, hook in list(mod._forward_hooks.items()):
        if key not in new._forward_hooks:
            with_kwargs = key in mod._forward_hooks_with_kwargs
            always_call = key in mod._forward_hooks_always_called
            new.register_forward_hook(hook, with_kwargs=with_kwargs, always_call=always_call)
    return new.to(devices.pop()) if devices else new


def adopt_masks(model: Model) -> Model:
    """Turn layers masked by `torch.nn.utils.prune` or `torch.ao.pruning` into training layers.

    They change in place, and keep their masks and parameters. Then train further, or call `pack`.
    """
    with rolled_back_on_error(model):
        masks: dict[str, Tensor] = {}
        for module, name in first_names(model).items():
            with located(name):
                masks |= _take_masks(module, prefix_of(name))
        if not masks:
            raise ValueError(
                "No layer of the model has a mask from torch. If the masks were made permanent, "
                "pack the zeros with PackedLinear.from_dense(layer), or with a Prune rule."
            )
        adopted = [
            (tie, _pruning(tie, masks))
            for tie in find_ties(model, basic_only=True)
            if _masks_of(tie, masks)
        ]
    for tie, pruning in adopted:
        add_transform(tie.layers, "pruning", pruning)
    for name, module in walk(model):
        if (mask := masks.get(key := f"{prefix_of(name)}bias")) is not None:
            module.get_parameter("bias").detach().masked_fill_(~mask, 0)
            warn(f"{key}: its mask is multiplied in once, and will not hold in training.")
    update_fused_paths(model)
    return model


def _take_masks(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """Make the module's masked weights plain parameters, and return their masks by full name."""
    weights = ["weight"] if kind_of(module) else []
    if isinstance(module, nn.MultiheadAttention):
        weights = [f"{projection}_weight" for projection in PROJECTIONS]
    found: dict[str, tuple[Any, Tensor]] = {}
    hooks = {k: h for k, h in module._forward_pre_hooks.items() if isinstance(h, BasePruningMethod)}
    # A training layer's bias must be a plain parameter, so its mask is taken with the weight's.
    taken = [*weights, "bias"] if any(h._tensor_name in weights for h in hooks.values()) else []
    for key, hook in hooks.items():
        if (own := hook._tensor_name) in taken:
            found[own] = (getattr(module, f"{own}_orig"), getattr(module, f"{own}_mask"))
            remove_attributes(module, own, f"{own}_orig", f"{own}_mask")
            del module._forward_pre_hooks[key]
        else:
            _warn_of_mask_left(prefix + own)
    if is_parametrized(module):
        chains: Any = module.parametrizations
        masked = [own for own in chains if any(isinstance(p, FakeSparsity) for p in chains[own])]
        if all(own in weights and own in masked and len(chains[own]) == 1 for own in chains):
            found |= {own: (chains[own].original, chains[own][0].mask) for own in masked}
            # Not `remove_parametrizations`, which edits a class that deep copies share.
            module.__class__ = type_before_parametrizations(module)
            remove_attributes(module, "parametrizations")
        else:
            for own in masked:
                _warn_of_mask_left(prefix + own)
    for own, (weight, mask) in sorted(found.items()):  # each goes in front, so bias ends up last
        if mask.shape != weight.shape or not ((mask == 0) | (mask == 1)).all():
            raise ValueError(f"the mask of its {own} is not zeros and ones in that weight's shape")
        others = dict(module._parameters)
        module._parameters.clear()
        module._parameters.update({own: weight, **others})
    return {prefix + own: mask.bool() for own, (_, mask) in found.items()}


def _warn_of_mask_left(name: str) -> None:
    warn(
        f"{name} keeps torch's mask: only the weight of a Linear, Conv1D, Conv2d, Embedding or "
        "MultiheadAttention with no other parametrization can be adopted."
    )


def _masks_of(tie: Tie, masks: Mapping[str, Tensor]) -> dict[nn.Module, Tensor]:
    """Return the mask of each of the tied layers that has one."""
    keys = {prefix_of(name) + "weight": layer for name, layer in tie.members.items()}
    keys |= {f"{name}_weight": layer for name, layer in tie.members.items()}  # in an attention
    return {layer: masks[key] for key, layer in keys.items() if key in masks}


def _pruning(tie: Tie, masks: Mapping[str, Tensor]) -> Pruning:
    layer, own = tie.layers[0], list(_masks_of(tie, masks).values())
    with located(tie.name):
        if tie.obstacle:
            raise ValueError(f"its mask cannot be adopted, as {tie.obstacle}")
        if len(own) < len(tie.layers) or not all(torch.equal(mask, own[0]) for mask in own):
            raise ValueError(
                f"its weight is shared by {', '.join(tie.members)}, which must then share a mask; "
                "give them all the same one"
            )
        kind: Kind = kind_of(layer)  # type: ignore[assignment]
        pruning = Pruning(checked_matrix(layer), Magnitude(), Unstructured(), "layer")
    pruning.mask.copy_(kind.to_matrix(own[0]))
    pruning.sparsity = pruning.count_pruned() / pruning.mask.numel()
    return pruning
