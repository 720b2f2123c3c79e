"""A layer's inputs and outputs as matrices with a row for each token, or each pixel."""

from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn

from ..model.batches import Padding


def input_rows(name: str, layer: nn.Module, input: Tensor, padding: Padding) -> Tensor:
    """The groups of a convolution are pooled: each adds rows of its own."""
    if not isinstance(layer, nn.Conv2d):
        return padding.tokens(name, input)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = F.pad(input, layer._reversed_padding_repeated_twice, mode)
    geometry = cast(Any, (layer.kernel_size, layer.dilation, 0, layer.stride))
    return F.unfold(padded, *geometry).mT.reshape(-1, layer.weight[0].numel())


def output_rows(name: str, layer: nn.Module, output: Tensor, padding: Padding) -> Tensor:
    if isinstance(layer, nn.Conv2d):
        return output.movedim(-3, -1).reshape(-1, output.shape[-3])
    return padding.tokens(name, output)


def is_grouped(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.groups > 1


def only_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return cast(Tensor, args[0] if args else kwargs["input"])
