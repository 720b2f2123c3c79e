"""Notices when a layer's output goes straight into a sum, as on a residual connection."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_ADDS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__)


class ResidualWatch(TorchFunctionMode):
    """Only an output's first use counts: what is added later may have been computed from it."""

    def __init__(self) -> None:
        super().__init__()
        self._awaited: dict[int, tuple[Tensor, Callable[[Tensor], None]]] = {}

    def follow(self, output: Tensor, on_sum: Callable[[Tensor], None]) -> None:
        """Calls `on_sum` with the other term, if that is where `output` goes."""
        self._awaited[id(output)] = output, on_sum

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._awaited:
            return func(*args, **kwargs)
        used = [x for x in tree_leaves((args, kwargs)) if id(x) in self._awaited]
        if func in _ADDS and not kwargs and len(args) == 2 and args[0] is not args[1]:
            for output in used:
                other = args[args[0] is output]
                if isinstance(other, Tensor) and other.shape == output.shape:
                    self._awaited.pop(id(output))[1](other)
        versions = [_version(x) for x in used]
        result = func(*args, **kwargs)
        for output, version in zip(used, versions, strict=True):
            # Asking for a shape is no use of it, and nor is dropout in eval mode.
            made = [x for x in tree_leaves(result) if isinstance(x, Tensor) and x is not output]
            if made or _version(output) != version:
                self._awaited.pop(id(output), None)
        return result


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
