"""A layer's inputs and outputs as matrices with a row for each token, or each pixel."""

from typing import Any, cast

from torch import Tensor

from ..model.batches import Padding


def input_rows(name: str, layer: Any, input: Tensor, padding: Padding) -> Tensor:
    return _without_padding(name, layer, layer.kind.input_rows(layer, input), padding)


def output_rows(name: str, layer: Any, output: Tensor, padding: Padding) -> Tensor:
    return _without_padding(name, layer, layer.kind.output_rows(output), padding)


def _without_padding(name: str, layer: Any, rows: Tensor, padding: Padding) -> Tensor:
    return rows.flatten(0, -2) if layer.kind.spatial_dims else padding.tokens(name, rows)


def only_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Return the input of a call to a layer, whether it was passed by position or by name."""
    return cast(Tensor, args[0] if args else kwargs["input"])
