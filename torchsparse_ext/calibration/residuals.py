"""Notices when a layer's output goes straight into a sum, as on a residual connection."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .batch import tensors_in, version_of

_ADDS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__)


class ResidualWatch(TorchFunctionMode):
    """Only an output's first use counts: what is added later may have been computed from it."""

    def __init__(self) -> None:
        super().__init__()
        self._watched: dict[int, tuple[Tensor, Callable[[Tensor], None]]] = {}

    def watch(self, output: Tensor, on_sum: Callable[[Tensor], None]) -> None:
        """Call `on_sum` with the other term, if the next use of `output` is an addition."""
        self._watched[id(output)] = output, on_sum

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._watched:
            return func(*args, **kwargs)
        used = [x for x in tree_leaves((args, kwargs)) if id(x) in self._watched]
        if func in _ADDS and not kwargs and len(args) == 2 and args[0] is not args[1]:
            for output in used:
                other = args[args[0] is output]
                if isinstance(other, Tensor) and other.shape == output.shape:
                    self._watched.pop(id(output))[1](other)
        versions = [version_of(x) for x in used]
        result = func(*args, **kwargs)
        for output, version in zip(used, versions, strict=True):
            # Reading its shape does not count as a use, and nor does dropout in eval mode.
            if any(x is not output for x in tensors_in(result)) or version_of(output) != version:
                self._watched.pop(id(output), None)
        return result
