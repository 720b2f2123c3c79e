"""Runs the model on a calibration batch, and turns activations into a row for each token."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..model.batches import Forward, Padding, call_with_batch
from ..model.modules import first_names, unwrap


class Batch:
    """One of the user's batches. Its `padding` is known once it has run."""

    def __init__(
        self, model: nn.Module, names: Mapping[nn.Module, str], data: Any, forward: Forward
    ) -> None:
        self.model, self._names, self._data, self._forward = model, names, data, forward

    def run(self) -> Any:
        """Return the model's output."""
        keywords = self._data if isinstance(self._data, Mapping) else {}
        self.padding = Padding.of_call(self.model, (), keywords)
        self._row_counts = _row_counts(self._data)
        with self.model.register_forward_pre_hook(self._read_call, with_kwargs=True):
            return self._forward(self.model, self._data)

    def input_rows(self, layer: Any, input: Tensor) -> Tensor:
        """Return a layer's input as a matrix, with a row for each pixel or unpadded token."""
        rows = layer.kind.input_rows(layer, on_device_of(layer, input))
        return self._without_padding(layer, rows)

    def output_rows(self, layer: Any, output: Tensor) -> Tensor:
        """Return a layer's output as a matrix, in the order of `input_rows`."""
        return self._without_padding(layer, layer.kind.output_rows(output))

    def is_routed(self, input: Tensor) -> bool:
        """Return whether a layer's input holds only some of the batch's tokens, as an expert's."""
        return input.dim() == 2 and len(input) not in self._row_counts

    def _without_padding(self, layer: Any, rows: Tensor) -> Tensor:
        if layer.kind.spatial_dims or layer.kind.is_stack:  # its rows are not the batch's tokens
            return rows.flatten(0, -2)
        return self.padding.tokens(self._names[layer], rows)

    def _read_call(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(tensor.is_inference() for tensor in tensors_in((args, kwargs))):
            args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))  # for autograd
        self._row_counts |= _row_counts((args, kwargs))
        if (padding := Padding.of_call(model, args, kwargs)).source is not None:
            self.padding = padding
        return args, kwargs


def read_batches(model: nn.Module, data: Iterable[Any], forward: Forward | None) -> list[Batch]:
    """Read the batches once, since a DataLoader would shuffle them anew for every pass."""
    if isinstance(data, Mapping | Tensor | str):
        raise ValueError(
            f"calibrate() takes several batches, and found one {type(data).__name__}; "
            "put it in a list."
        )
    names = first_names(model)
    batches = [Batch(unwrap(model), names, item, forward or call_with_batch) for item in data]
    if not batches:
        raise ValueError("calibrate() got no batches; pass a list or a DataLoader with some.")
    return batches


def on_device_of(layer: Any, input: Tensor) -> Tensor:
    """Move an input as Accelerate will in a split model, but only after our hooks have seen it."""
    return input.to(layer.weight.device)


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def version_of(tensor: Tensor) -> int:
    """Return a number that grows whenever the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def _row_counts(inputs: Any) -> set[int]:
    """Return the numbers of examples and of tokens that the tensors in `inputs` may hold."""
    return {tensor.shape[:dims].numel() for tensor in tensors_in(inputs) for dims in (1, 2)}
