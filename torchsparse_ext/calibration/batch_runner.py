"""Runs the model on a calibration batch, and remembers which of its tokens are padding."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..model.batches import Forward, Padding, call_with_batch
from ..model.modules import first_names, unwrap


class BatchRunner:
    """Called with the index of a batch, it returns the model's output."""

    def __init__(self, model: nn.Module, batches: Iterable[Any], forward: Forward | None) -> None:
        if isinstance(batches, Mapping | Tensor | str):
            raise ValueError(
                f"calibrate() takes several batches, and found one {type(batches).__name__}; "
                "put it in a list."
            )
        # Every pass must see the same batches, which a DataLoader would shuffle anew.
        self._batches, self._forward = list(batches), forward or call_with_batch
        if not self._batches:
            raise ValueError("calibrate() got no batches; pass a list or a DataLoader with some.")
        self.model, self.names = unwrap(model), first_names(model)
        self.paddings: dict[int, Padding] = {}  # of each batch that has run
        self._row_counts: dict[int, set[int]] = {}

    def __len__(self) -> int:
        return len(self._batches)

    def __call__(self, index: int) -> Any:
        def read_call(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            if any(tensor.is_inference() for tensor in tensors_in((args, kwargs))):
                args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))  # for autograd
            self._row_counts[index] |= _row_counts((args, kwargs))
            if (padding := Padding.of_call(model, args, kwargs)).source is not None:
                self.paddings[index] = padding
            return args, kwargs

        batch = self._batches[index]
        keywords = batch if isinstance(batch, Mapping) else {}
        self.paddings[index] = Padding.of_call(self.model, (), keywords)
        self._row_counts[index] = _row_counts(batch)
        with self.model.register_forward_pre_hook(read_call, with_kwargs=True):
            return self._forward(self.model, batch)

    def is_routed(self, index: int, input: Tensor) -> bool:
        """Return whether a layer's input holds only some of a batch's tokens, as an expert's."""
        return input.dim() == 2 and len(input) not in self._row_counts[index]


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def version_of(tensor: Tensor) -> int:
    """Return a number that grows whenever the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def _row_counts(inputs: Any) -> set[int]:
    """Return the numbers of examples and of tokens that the tensors in `inputs` may hold."""
    return {tensor.shape[:dims].numel() for tensor in tensors_in(inputs) for dims in (1, 2)}
