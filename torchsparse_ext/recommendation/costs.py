"""What each setting of a layer costs: its bytes, and its time on this machine."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..compressor import compress
from ..formats.layouts.panels import SPARSE_FROM
from ..model.batches import only_input
from ..nn import SparseLayer
from ..nn.kind import matrix_of
from ..rules import Prune, Quantize
from ..utils.module_attributes import shallow_copy
from ..utils.progress import tracked
from .roles import Roles
from .settings import Setting

Costs = dict[str, dict[Setting, float]]

_MAX_WEIGHTS = 1 << 23  # a larger layer is timed on some of its rows
_ROUNDS = 7


def size_of(layer: nn.Module, setting: Setting) -> float:
    """Return the mean of a weight's bytes in a file and in memory.

    They differ, since kernels hold codes of 5 to 7 bits in 8, and index the sparse ones.
    """
    matrix, bits = matrix_of(layer), setting.bits
    count, (rows, cols) = matrix.numel(), matrix.shape
    kept, groups = (
        count * (1 - setting.sparsity),
        rows * math.ceil(cols / (setting.group_size or cols)),
    )
    stored = bits / 8 or matrix.element_size()
    held = (0.5 if bits <= 4 else 1) if bits else stored
    held_dense = stored if bits <= 3 else held
    in_file = min(count * stored, kept * stored + count / 8)
    in_memory = kept * (held + 1) if setting.sparsity >= SPARSE_FROM else count * held_dense
    return (in_file + in_memory) / 2 + 2 * groups * bool(bits)


class _Shape(NamedTuple):
    """All that the time of one call to a layer depends on."""

    weight: tuple[int, ...]
    input: tuple[int, ...]
    convolution: tuple[Any, ...]  # its stride and the like; empty for a linear layer


def times_of(
    roles: Roles, options: Mapping[str, Sequence[Setting]], run: Callable[[], Any], device: Any
) -> Costs:
    """Return the seconds that each option takes, for all the calls that `run` makes to its layer.

    The model's layers must be training layers. Each distinct shape is packed and timed once.
    """
    calls = _record_calls(roles, options, run)
    wanted: dict[tuple[_Shape, Setting], nn.Module] = {}
    for name, found in calls.items():
        wanted |= {(shape, s): layer for shape, layer, _ in found for s in options[name]}
    inputs = {shape: _random(shape.input, layer).to(device) for (shape, _), layer in wanted.items()}
    stand_ins = {
        key: _stand_in(wanted[key], *key, roles.is_causal_lm).to(device)
        for key in tracked("Timing the layers", list(wanted))
    }
    # As in a model, a layer should find its code and its input in the caches, but not its weight.
    # So a twin runs just before it, and all the others between its rounds.
    turns = [(key, copy.deepcopy(layer), layer) for key, layer in stand_ins.items()]
    least = dict.fromkeys(stand_ins, math.inf)
    for key, twin, layer in turns * _ROUNDS:
        _seconds(twin, inputs[key[0]])
        least[key] = min(least[key], _seconds(layer, inputs[key[0]]))
    return {
        name: {s: sum(least[shape, s] * n for shape, _, n in calls[name]) for s in settings}
        for name, settings in options.items()
    }


def _record_calls(
    roles: Roles, names: Mapping[str, Any], run: Callable[[], Any]
) -> dict[str, list[tuple[_Shape, nn.Module, float]]]:
    """Return each call's shape and layer, and how many times the work of that shape it does."""
    calls = defaultdict(list)
    owners: dict[Any, str] = {m: name for name in names for m in roles.ties[name].layers}

    def record(layer: Any, args: Any, kwargs: Any) -> None:
        input, (rows, cols) = only_input(args, kwargs), matrix_of(layer).shape
        if layer.kind.spatial_dims:
            geometry = (layer.stride, layer.padding, layer.dilation, layer.groups)
            shape, repeats = _Shape((*layer.weight.shape,), (*input.shape,), geometry), 1.0
        else:
            tokens, repeats = max(1, input.numel() // cols), 1
            if layer.kind.is_stack:  # an even share for each expert in use
                repeats = max(1, sum(map(bool, args[1])))
                rows, tokens = rows // len(args[1]), max(1, tokens // repeats)
            timed = min(rows, max(1, _MAX_WEIGHTS // cols))
            shape, repeats = _Shape((timed, cols), (tokens, cols), ()), repeats * rows / timed
        calls[owners[layer]].append((shape, layer, repeats))

    with ExitStack() as hooks, torch.no_grad():
        for layer in (layer for layer in owners if not layer.kind.takes_indices):
            hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        run()
    return calls


def _stand_in(layer: Any, shape: _Shape, setting: Setting, is_causal_lm: bool) -> nn.Module:
    """Return a packed layer of that shape and setting, with random weights."""
    if shape.convolution:
        twin = shallow_copy(layer)
        cast(SparseLayer, twin).strip_()
    else:
        twin = nn.Linear(shape.weight[1], shape.weight[0], bias=False, device="meta")
    twin.weight, twin.bias = nn.Parameter(_random(shape.weight, layer), False), None  # type: ignore[assignment]
    rules = [_without_data(rule) for rule in setting.rules(is_causal_lm)]
    return compress(twin.eval(), rules).pack() if rules else twin


def _without_data(rule: Any) -> Any:
    if isinstance(rule, Prune):
        return replace(rule, criterion="magnitude")
    return replace(rule, rounding="nearest") if isinstance(rule, Quantize) else rule


def _random(shape: Sequence[int], layer: Any) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(layer.weight.dtype)


@torch.no_grad()
def _seconds(layer: nn.Module, input: Tensor) -> float:
    start = time.perf_counter()
    layer(input)
    torch.get_device_module(input.device).synchronize(input.device)
    return time.perf_counter() - start
