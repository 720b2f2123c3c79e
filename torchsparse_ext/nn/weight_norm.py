"""Folds `weight_norm` into a plain weight while a layer is compressed, and restores it afterwards.

Masks and grids apply to the weight itself, not to its direction. The direction's parameter becomes
the weight, so an optimizer goes on training it. State dicts keep the keys of both parts.
"""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.weight_norm import WeightNorm as Hook

from ..utils.module_attributes import remove_attributes, set_class

FOLDED = "_folded_weight_norm"  # the attribute of a layer that holds its `WeightNorm`

# The keys of the magnitude and the direction, for the parametrization and for the older hook.
_KEYS = {
    True: ("parametrizations.weight.original0", "parametrizations.weight.original1"),
    False: ("weight_g", "weight_v"),
}


class WeightNorm(NamedTuple):
    dim: int
    is_parametrization: bool

    @property
    def keys(self) -> tuple[str, str]:
        return _KEYS[self.is_parametrization]

    def magnitude(self, weight: Tensor) -> Tensor:
        return torch.norm_except_dim(weight, 2, self.dim)

    def split(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return a magnitude and a direction. A direction of all zeros would give NaN."""
        magnitude = self.magnitude(weight)
        return magnitude, torch.where(magnitude == 0, 1, weight)

    def join(self, magnitude: Tensor, direction: Tensor) -> Tensor:
        return direction * (magnitude / self.magnitude(direction))


def weight_norm_of(module: Any) -> WeightNorm | None:
    """Return the module's weight norm, if nothing else computes any of its parameters."""
    if (lists := module._modules.get("parametrizations")) is not None:
        is_alone = list(lists) == ["weight"] and len(lists.weight) == 1
        is_norm = is_alone and type(lists.weight[0]).__name__ == "_WeightNorm"
        return WeightNorm(lists.weight[0].dim, True) if is_norm else None
    hooks = (hook for hook in module._forward_pre_hooks.values() if isinstance(hook, Hook))
    return next((WeightNorm(hook.dim, False) for hook in hooks if hook.name == "weight"), None)


@torch.no_grad()
def fold_(module: Any) -> None:
    if (norm := weight_norm_of(module)) is None:
        return
    magnitude, weight = map(module.get_parameter, norm.keys)
    weight.copy_(norm.join(magnitude, weight))
    # Not `remove_parametrizations`: it changes a class that deep copies of the module share.
    set_class(module, parametrize.type_before_parametrizations(module))
    remove_attributes(module, "parametrizations", "weight", *_KEYS[False])
    for hooks in (module._forward_pre_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if isinstance(hook, Hook) or "weight_norm" in getattr(hook, "__qualname__", ""):
                del hooks[key]
    module._parameters["weight"], vars(module)[FOLDED] = weight, norm


def restore_(module: Any) -> None:
    """Give a plain layer the weight norm that was folded, if any was."""
    if (norm := vars(module).pop(FOLDED, None)) is None:
        return
    weight = module.weight
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # the hook is deprecated
        apply: Any = (
            parametrizations.weight_norm if norm.is_parametrization else nn.utils.weight_norm
        )
        apply(module, dim=norm.dim)
    for key, values in zip(norm.keys, norm.split(weight.detach()), strict=True):
        module.get_parameter(key).requires_grad_(weight.requires_grad).data = values


def split_in_state(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Replace a folded weight in a state dict by its two parts."""
    if norm := vars(module).get(FOLDED):
        parts = norm.split(state.pop(f"{prefix}weight").detach())
        state.update({prefix + key: part for key, part in zip(norm.keys, parts, strict=True)})


def join_in_state(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Undo `split_in_state`, for the keys of either form of weight norm."""
    for keys in _KEYS.values() if FOLDED in vars(module) else ():
        if all(prefix + key in state for key in keys):
            parts = (state.pop(prefix + key) for key in keys)
            state[f"{prefix}weight"] = vars(module)[FOLDED].join(*parts)
