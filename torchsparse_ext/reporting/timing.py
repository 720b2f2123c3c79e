"""Times packed layers beside their dense forms, on the inputs that an example brings them."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..model.batches import call_with_batch
from ..model.modules import unwrap
from ..nn import PackedLayer

# A layer timed in a loop of its own would find its weight in cache, which in a model it does not.
# So layers run in the model's order, as many at a go as have this many bytes of dense weights.
_DENSE_NBYTES_AT_A_GO = 1 << 28

_SECONDS_AT_A_GO, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.5, 3, 50


class Timing(NamedTuple):
    latency_us: float
    dense_latency_us: float


def time_packed_layers(model: nn.Module, example: Any) -> dict[nn.Module, Timing]:
    """Of each that the example reaches, the median time for all of its calls."""
    layers = [module for module in model.modules() if isinstance(module, PackedLayer)]
    if not layers:
        raise ValueError("report: the model has no packed layers to time; pack() it first.")
    inputs = _inputs_of(layers, unwrap(model), example)
    timings: dict[nn.Module, Timing] = {}
    for run in _runs(list(inputs)):
        timings |= _time_together({layer: inputs.pop(layer) for layer in run})
    return timings


def _inputs_of(
    layers: Sequence[PackedLayer], model: nn.Module, example: Any
) -> dict[PackedLayer, list[Tensor]]:
    inputs = defaultdict(list)

    def keep(layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        inputs[layer].append(args[0] if args else kwargs["input"])

    modes = {module: module.training for module in model.modules()}
    hooks = [layer.register_forward_pre_hook(keep, with_kwargs=True) for layer in layers]
    try:
        call_with_batch(model.eval(), example)
    finally:
        for hook in hooks:
            hook.remove()
        for module, mode in modes.items():
            module.training = mode
    return inputs


def _runs(layers: Sequence[PackedLayer]) -> Iterator[list[PackedLayer]]:
    run, nbytes = [], 0
    for layer in layers:
        run.append(layer)
        nbytes += layer.weight_shape.numel() * layer.packed_weight.dtype.itemsize
        if nbytes >= _DENSE_NBYTES_AT_A_GO or layer is layers[-1]:
            yield run
            run, nbytes = [], 0


def _time_together(inputs: dict[PackedLayer, list[Tensor]]) -> dict[nn.Module, Timing]:
    """A round runs both forms, so a machine that speeds up or slows down treats them alike."""
    twins = {layer: layer.to_dense() for layer in inputs}
    packed: list[tuple[nn.Module, list[Tensor]]] = list(inputs.items())
    dense = [(twins[layer], xs) for layer, xs in inputs.items()]
    samples: dict[nn.Module, list[float]] = defaultdict(list)
    deadline = time.perf_counter() + _SECONDS_AT_A_GO
    for finished in range(_MOST_ROUNDS + 1):  # the first warms up
        for calls in (packed, dense):
            # Or the first layer would pay for the code that the other pass has put out of cache.
            _microseconds(calls[-1][0], calls[-1][1][0])
            for layer, xs in calls:
                samples[layer].append(sum(_microseconds(layer, x) for x in xs))
        if finished >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
    medians = {layer: statistics.median(times[1:]) for layer, times in samples.items()}
    return {layer: Timing(medians[layer], medians[twin]) for layer, twin in twins.items()}


def _microseconds(layer: nn.Module, x: Tensor) -> float:
    device = None if x.is_cpu else torch.get_device_module(x.device)
    if device:
        device.synchronize(x.device)
    start = time.perf_counter()
    layer.forward(x)  # without the user's hooks
    if device:
        device.synchronize(x.device)
    return 1e6 * (time.perf_counter() - start)
