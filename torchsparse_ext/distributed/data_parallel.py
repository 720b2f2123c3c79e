"""What modules need to work in the replicas of `nn.DataParallel`.

For each forward pass, it makes a shallow copy of every module for every device. It then assigns to
each copy its children's copies, and copies of its tensors; parameters become plain attributes.
Any other attribute still refers to what the original has, on the first device.
"""

from typing import Any, TypeVar

import torch
from torch import nn

from ..backends.scalars import note_scalar, noted_scalar
from ..utils.module_attributes import shallow_copy

Module = TypeVar("Module", bound=nn.Module)

_ORIGINAL = "_replica_of"


class KnowsOriginal(nn.Module):
    """A module whose replicas can tell it what they have seen."""

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        vars(replica)[_ORIGINAL] = (self,)  # in a tuple, so that it is not taken for a shared child
        return replica


def original_of(module: Module) -> Module:
    """Return the `KnowsOriginal` that `module` is a replica of, or else `module`."""
    return vars(module).get(_ORIGINAL, (module,))[0]


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def move_shared_modules_(replica: nn.Module, device: torch.device) -> None:
    """Give a replica copies on `device` of the modules that it shares with another parent.

    Gradients reach the originals' parameters through the copies.
    """
    copies: dict[nn.Module, nn.Module] = {}

    def moved(module: nn.Module) -> nn.Module:
        if is_replica(module):
            return module
        if module not in copies:
            copy = copies[module] = shallow_copy(module)
            for tensors in (copy._parameters, copy._buffers):
                move_tensors(tensors)
            for holder in (copy._modules, vars(copy)):
                move_within(holder)
        return copies[module]

    def move_tensors(holder: dict[str, Any]) -> None:
        for name, tensor in holder.items():
            if tensor is not None:
                holder[name] = tensor.to(device)
                note_scalar(holder[name], noted_scalar(tensor))

    def move_within(holder: dict[str, Any]) -> None:
        holder.update({k: moved(m) for k, m in holder.items() if isinstance(m, nn.Module)})

    move_within(vars(replica))
