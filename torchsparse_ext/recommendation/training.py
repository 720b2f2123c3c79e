"""Applies rules to a model from start to end: calibrates, distils for a given time, and packs."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..compressor import Compressor, compress
from ..model.batches import Forward
from ..model.ties import find_ties
from ..nn import SparseLayer
from ..rules import LayerRule, Prune, Quantize, Rule, Schedule
from ..utils.paging import is_paging, paged_copy, will_use
from ..utils.progress import working
from .directions import sensitive_directions
from .distilling import Lessons, distil_
from .roles import takes_indices

# The peak learning rate, over the root mean square of what compression did to the weights. That is
# about 2e-4 for DistilBERT at 90% sparsity, and far less where there is little to repair.
_RATE = 0.005
_BATCHES_FOR_DIRECTIONS = 12


def build(
    model: nn.Module,
    rules: Sequence[Rule],
    calibration: Sequence[Any],
    *,
    forward: Forward | None = None,
    lessons: Lessons | None = None,
    in_float32: bool = False,
    check: Callable[[Compressor], None] = lambda _: None,
) -> nn.Module:
    """Return the model, packed in place. `check` may refuse the rules before the slow work."""
    will_use(None)
    device, layer_rules = (
        next(model.parameters()).device,
        [r for r in rules if isinstance(r, LayerRule)],
    )
    needs_data = bool(calibration) and any(rule.needs_data for rule in layer_rules)
    with _in_float32(model) if in_float32 and (needs_data or lessons) else nullcontext():
        if lessons:
            sample = itertools.islice(lessons.batches(), _BATCHES_FOR_DIRECTIONS)
            directions = sensitive_directions(model.eval(), sample)
        compressor = compress(model.eval(), _with_late_rounding(model, rules) if lessons else rules)
        check(compressor)
        before = {m: m.weight.detach().clone() for m in _layers_to_train(model)} if lessons else {}
        if compressor.needs_calibration:
            compressor.calibrate(calibration, forward)
        if lessons:
            rate = _RATE * _size_of_change(before)
            trained, before = list(before), {}
            distil_(model, trained, lessons, directions, rate)
            compressor.step()  # starts the quantization that has waited
            if compressor.needs_calibration:
                compressor.calibrate(calibration, forward)
        will_use(None)
        with working("Packing"):
            compressor.pack()
        will_use(None)
    return model.to(device) if is_paging() and device.type != "cpu" else model


@contextmanager
def _in_float32(model: nn.Module) -> Iterator[None]:
    """Compute in float32, which is faster on a CPU. Tensors that were float32 before stay so."""

    def floats() -> dict[str, Tensor]:
        named = (*model.named_parameters(), *model.named_buffers())
        return {name: tensor for name, tensor in named if tensor.is_floating_point()}

    wide = {name for name, tensor in floats().items() if tensor.dtype is torch.float32}
    dtype = next((p.dtype for name, p in model.named_parameters() if name not in wide), None)
    for tensor in (tensor for name, tensor in floats().items() if name not in wide):
        tensor.data = _converted(tensor.data, torch.float32)
    yield
    if dtype is not None and dtype.is_floating_point:
        values = {name: tensor.data for name, tensor in floats().items() if name in wide}
        model.to(dtype)
        for name, tensor in floats().items():
            tensor.data = values.get(name, tensor.data)


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return paged_copy(tensor, dtype) if tensor.is_cpu else tensor.to(dtype)


def _with_late_rounding(model: nn.Module, rules: Sequence[Rule]) -> list[Rule]:
    """Make the quantization of pruned layers wait for step 1, as floats train faster and better."""
    prunings = [rule for rule in rules if isinstance(rule, Prune)]
    pruned = [tie for tie in find_ties(model) if any(tie.matching(r.targets) for r in prunings)]
    return [
        replace(rule, schedule=Schedule(start=1))
        if isinstance(rule, Quantize)
        and (rule.schedule or any(tie.matching(rule.targets) for tie in pruned))
        else rule
        for rule in rules
    ]


def _layers_to_train(model: nn.Module) -> list[SparseLayer]:
    """Return the pruned layers, which have most to regain and train fastest; or else all."""
    layers = [m for m in model.modules() if isinstance(m, SparseLayer) and not takes_indices(m)]
    return [layer for layer in layers if layer.prunings()] or layers


@torch.no_grad()
def _size_of_change(before: Mapping[SparseLayer, Tensor]) -> float:
    """Return the root mean square change of the weights, but no more than their own.

    Refit gives large weights to inputs that hardly vary, which says nothing of the error.
    """
    sizes = sum(float(weight.float().square().sum()) for weight in before.values())
    changes = sum(
        float((m.effective_weight() - w).float().square().sum()) for m, w in before.items()
    )
    count = sum(weight.numel() for weight in before.values())
    return math.sqrt(min(changes, sizes) / count) if changes else 0.01  # as if layers were dropped
