"""Times packed layers against their dense forms, on the inputs that they get from an example."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..model.batches import call_with_batch, only_input
from ..model.modules import unwrap
from ..model.rollback import restoring
from ..nn import PackedLayer

# A layer timed alone would find its weight in the cache, which does not happen inside a model. So
# layers run in the model's order, in groups that have this many bytes of dense weights.
_GROUP_NBYTES = 1 << 28

_GROUP_SECONDS, _MIN_ROUNDS, _MAX_ROUNDS = 0.5, 3, 50


class Timing(NamedTuple):
    latency_us: float
    dense_latency_us: float


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def time_packed_layers(model: nn.Module, example: Any) -> dict[nn.Module, Timing]:
    """Return, for each packed layer that `example` reaches, the median total time of its calls."""
    layers = [module for module in model.modules() if isinstance(module, PackedLayer)]
    if not layers:
        raise ValueError("report: the model has no packed layers to time; pack() it first.")
    inputs = _inputs_of(layers, unwrap(model), example)
    timings: dict[nn.Module, Timing] = {}
    group, nbytes = {}, 0
    for layer in list(inputs):
        group[layer] = inputs.pop(layer)
        nbytes += layer.weight_shape.numel() * layer.packed_weight.dtype.itemsize
        if nbytes >= _GROUP_NBYTES or not inputs:
            timings |= _time_together(group)
            group, nbytes = {}, 0
    return timings


def _inputs_of(
    layers: Sequence[PackedLayer], model: nn.Module, example: Any
) -> dict[PackedLayer, list[_Call]]:
    """Run the model once in eval mode, and return the inputs of each call to each layer."""
    inputs = defaultdict(list)

    def keep(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        device = layer.packed_weight.data.device  # in a split model, a later hook moves the input
        inputs[layer].append(tree_map_only(Tensor, lambda t: t.to(device), _Call(args, kwargs)))

    with restoring(model.modules(), "training") as undo:
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(keep, with_kwargs=True))
        call_with_batch(model.eval(), example)
    return inputs


def _time_together(inputs: dict[PackedLayer, list[_Call]]) -> dict[nn.Module, Timing]:
    """Time a group, alternating packed and dense so that machine noise affects both alike."""
    twins = {layer: layer.to_dense() for layer in inputs}
    packed: list[tuple[nn.Module, list[_Call]]] = list(inputs.items())
    dense = [(twins[layer], xs) for layer, xs in inputs.items()]
    samples: dict[nn.Module, list[float]] = defaultdict(list)
    deadline = time.perf_counter() + _GROUP_SECONDS
    for finished in range(_MAX_ROUNDS + 1):  # the first round is a warm-up
        for calls in (packed, dense):
            # An untimed call first, to bring back the code that the other pass evicted from cache.
            _microseconds(calls[-1][0], calls[-1][1][0])
            for layer, xs in calls:
                samples[layer].append(sum(_microseconds(layer, x) for x in xs))
        if finished >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
    medians = {layer: statistics.median(times[1:]) for layer, times in samples.items()}
    return {layer: Timing(medians[layer], medians[twin]) for layer, twin in twins.items()}


def _microseconds(layer: nn.Module, call: _Call) -> float:
    device = only_input(*call).device
    synchronize = partial(torch.get_device_module(device).synchronize, device)
    synchronize()
    start = time.perf_counter()
    layer.forward(*call.args, **call.kwargs)  # forward() skips the user's hooks
    synchronize()
    return 1e6 * (time.perf_counter() - start)
