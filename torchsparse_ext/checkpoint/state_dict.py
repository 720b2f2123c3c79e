"""Loads a state dict as torch does, in time that is linear in the number of modules."""

from collections import defaultdict
from typing import Any

from torch import nn

from ..model.modules import unwrap

# torch has no public way to run a single module's load hooks.
_HAS_HOOKS = all(
    hasattr(nn.Module(), name) for name in ("_load_from_state_dict", "_load_state_dict_post_hooks")
)


def load_state_dict(model: nn.Module, state: dict[str, Any]) -> None:
    """Do what `model.load_state_dict(state, strict=False)` does, for keys without wrapper names.

    torch filters all of a module's keys once for each of its children, which is quadratic in a long
    stack of blocks. This groups them in one pass, and runs the same hooks in the same order.
    """
    state = {_with_wrappers(model, key): value for key, value in state.items()}
    is_overridden = getattr(model.load_state_dict, "__func__", 0) is not nn.Module.load_state_dict
    if is_overridden or not _HAS_HOOKS:
        model.load_state_dict(state, strict=False)
        return
    incompatible = nn.Module().load_state_dict({})  # empty lists of missing and unexpected keys
    errors: list[str] = []

    def visit(module: Any, own: dict[str, Any], prefix: str) -> None:
        module._load_from_state_dict(own, prefix, {}, True, *incompatible, errors)
        by_child: dict[str, dict[str, Any]] = defaultdict(dict)
        for key in (key for key in own if key.startswith(prefix)):
            by_child[key.removeprefix(prefix).partition(".")[0]][key] = own[key]
        for name, child in module._modules.items():
            if child is not None:
                visit(child, by_child[name], f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, incompatible)

    visit(model, state, "")
    if errors:
        raise RuntimeError(f"Could not load the {type(model).__name__}: {' '.join(errors)}")


def _with_wrappers(module: nn.Module, key: str) -> str:
    """Return `key` with the names of the wrappers on its path put back."""
    parts = []
    for part in key.split("."):
        parts.append(part)
        if (child := module._modules.get(part)) is not None and (module := unwrap(child)) != child:
            parts += next(name for name, m in child.named_modules() if m is module).split(".")
    # An activation checkpoint wrapper puts its own name back, in a load hook.
    return ".".join(part for part in parts if part != "_checkpoint_wrapped_module")
