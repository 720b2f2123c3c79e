"""The repeated blocks that most of a deep model is made of."""

from torch import nn

from ..nn.kind import kind_of
from .modules import prefix_of, unwrap


def find_blocks(model: nn.Module, name: str = "", *, whole_sequentials: bool = False) -> list[str]:
    """Return the names of the members that contain layers, of each outermost module list.

    That is a ModuleList or a Sequential. With `whole_sequentials`, a Sequential's other members
    count too, such as single layers and activation functions.
    """
    model, found = unwrap(model), []
    is_stack = isinstance(model, nn.ModuleList | nn.Sequential)
    takes_all = whole_sequentials and isinstance(model, nn.Sequential) and _has_layers(model)
    for part, child in model.named_children():
        child, path = unwrap(child), prefix_of(name) + part
        if not is_stack or isinstance(child, nn.ModuleList) or _is_sequence_of_blocks(child):
            found += find_blocks(child, path, whole_sequentials=whole_sequentials)
        elif takes_all or (kind_of(child) is None and _has_layers(child)):
            found.append(path)
    return found


def _has_layers(module: nn.Module) -> bool:
    return any(map(kind_of, module.modules()))


def _is_sequence_of_blocks(module: nn.Module) -> bool:
    """Return whether it is a Sequential of blocks, like a stage of a ResNet."""
    is_sequential = isinstance(module, nn.Sequential) and _has_layers(module)
    return is_sequential and not any(map(kind_of, module.children()))
