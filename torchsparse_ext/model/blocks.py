"""The repeated blocks that most of a deep model is made of."""

from torch import nn

from ..nn.kind import kind_of
from .modules import prefix_of, unwrap


def find_blocks(model: nn.Module, name: str = "") -> list[str]:
    """The names of the members of each outermost ModuleList or Sequential, but for lone layers."""
    model, found = unwrap(model), []
    is_stack = isinstance(model, nn.ModuleList | nn.Sequential)
    for part, child in model.named_children():
        child, path = unwrap(child), prefix_of(name) + part
        if not is_stack or isinstance(child, nn.ModuleList) or _is_stage(child):
            found += find_blocks(child, path)
        elif kind_of(child) is None and any(map(kind_of, child.modules())):
            found.append(path)
    return found


def _is_stage(module: nn.Module) -> bool:
    """A Sequential of blocks, as in a ResNet."""
    return isinstance(module, nn.Sequential) and not any(map(kind_of, module.children()))
