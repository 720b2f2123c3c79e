"""Measures the inputs of many layers in one pass, counting each token as far as it matters.

A language model's first token may be a thousand times as large as the rest, and hardly reach the
output. Counted like them, it would make one layer seem to cause most of the error.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..calibration.batch import Batch, on_device_of
from ..calibration.sensitivity import Sensitivity
from ..least_squares.moments import Moments
from ..model.batches import only_input
from ..utils.progress import tracked

_ROWS_OF_A_CALL = 1024  # at most; a convolution has one for each pixel
_NBYTES_OF_A_PASS, _MOST_PASSES = 1 << 30, 8


class InputStatistics(NamedTuple):
    """Weighted means over one layer's tokens, on the CPU."""

    mean_squares: Tensor
    gram: Tensor | None = None  # None if the inputs are taken to be uncorrelated
    squared_range: float = 0.0  # of a token's inputs, over which they would be rounded


def passes_for(layers: Mapping[str, Sequence[Any]]) -> Iterator[list[str]]:
    """Yield the names in a few runs, since all their Gram matrices may outweigh the model."""
    sizes = {name: sum(4 * m.matrix().shape[1] ** 2 for m in own) for name, own in layers.items()}
    limit = max(_NBYTES_OF_A_PASS, sum(sizes.values()) / _MOST_PASSES)
    names, nbytes = [], 0
    for name, size in sizes.items():
        names.append(name)
        if (nbytes := nbytes + size) >= limit:
            yield names
            names, nbytes = [], 0
    if names:
        yield names


@torch.no_grad()
def measure_inputs(
    batches: Sequence[Batch], layers: Sequence[nn.Module], sensitivity: Sensitivity
) -> dict[nn.Module, InputStatistics]:
    """Return the statistics of each of the layers that a batch reaches."""
    tallies = {layer: _Tally(layer, sensitivity) for layer in layers}
    for batch in tracked("Measuring inputs", batches):
        with ExitStack() as hooks:
            for layer, tally in tallies.items():
                hook = partial(tally.add_, batch)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            batch.run()
    found = ((layer, tallies.pop(layer).statistics()) for layer in list(tallies))
    return {layer: statistics for layer, statistics in found if statistics is not None}


class _Tally:
    def __init__(self, layer: Any, sensitivity: Sensitivity) -> None:
        self._moments = Moments(torch.empty(0, layer.matrix().shape[1]), {}, with_gram=True)
        self._moments.page_()
        self._sensitivities = sensitivity.relative_to_mean_token(layer)
        self._squared_ranges: list[float] = []

    def add_(self, batch: Batch, layer: Any, args: Any, kwargs: Any) -> None:
        input = on_device_of(layer, only_input(args, kwargs))
        if not len(rows := batch.input_rows(layer, input).float()):
            return
        weights = self._sensitivities.get(batch)
        if weights is None or len(weights) != len(rows):
            weights = rows.new_ones(len(rows))
        weights = torch.minimum(weights, weights.sqrt()) + 1e-12  # a few must not decide alone
        if layer.kind.spatial_dims:  # each image has one range
            images = input.flatten(-1 - layer.kind.spatial_dims)
            self._squared_ranges.append(float(_squared_ranges(images).mean()))
        else:
            self._squared_ranges.append(float(weights @ _squared_ranges(rows) / weights.sum()))
        stride = -(-len(rows) // _ROWS_OF_A_CALL)
        self._moments.add_(rows[::stride].cpu(), {}, weights[::stride])

    def statistics(self) -> InputStatistics | None:
        if not self._squared_ranges or not self._moments.is_finite:
            return None
        found = self._moments.regression(None, None, centred=False)
        squared_range = sum(self._squared_ranges) / len(self._squared_ranges)
        return InputStatistics(found.mean_squares, found.gram, squared_range)


def _squared_ranges(tokens: Tensor) -> Tensor:
    return (tokens.amax(-1).float() - tokens.amin(-1)).square()
