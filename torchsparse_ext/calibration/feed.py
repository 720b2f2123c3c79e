"""The calibration batches, and the model that they are fed to."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..model.batches import Forward, Padding, call_with_batch
from ..model.modules import first_names, unwrap


class Feed:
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
        self.padding = Padding()  # of the batch that is running
        self._row_counts: set[int] = set()

    def __len__(self) -> int:
        return len(self._batches)

    def __call__(self, index: int) -> Any:
        batch = self._batches[index]
        self.padding = Padding.of_call(self.model, (), batch if isinstance(batch, Mapping) else {})
        self._row_counts = _row_counts(batch)
        with self.model.register_forward_pre_hook(self._read_call, with_kwargs=True):
            return self._forward(self.model, batch)

    def is_selection(self, input: Tensor) -> bool:
        """Whether a layer's input is some of the batch's tokens, as when routed to an expert."""
        return input.dim() == 2 and len(input) not in self._row_counts

    def _read_call(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(tensor.is_inference() for tensor in _tensors_in((args, kwargs))):
            args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))  # for autograd
        self._row_counts |= _row_counts((args, kwargs))
        if (padding := Padding.of_call(model, args, kwargs)).source is not None:
            self.padding = padding
        return args, kwargs


def _tensors_in(inputs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


def _row_counts(inputs: Any) -> set[int]:
    return {tensor.shape[:dims].numel() for tensor in _tensors_in(inputs) for dims in (1, 2)}
