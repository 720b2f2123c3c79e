"""Warnings raised by `compress`, the first step, `finalize` and `pack`."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import nn

from ..distributed import count_nonzero
from ..model.ties import Tie
from ..nn import SparseLayer
from ..nn.compilations import times_compiled
from ..nn.sparse import if_enabled
from ..pruning import Calibrated, Pruning, count_to_prune
from ..utils.errors import and_more, warn
from .plan import Assignment

# A share of zeros above what ternary quantization leaves, and so likely from earlier pruning.
_PRUNED_FROM = 0.48
_FEWEST_UNITS = 100  # both pruned and kept, for a mask to be told from chance
_COPY_THE_MASKS = (
    "If this is a copy of a model in training, such as a moving average, give it the masks and "
    "counters of that model's state dict too; they are not floats."
)


def warn_of_lost_zeros(assignments: Sequence[Assignment], values: Sequence[Any]) -> None:
    """Warn if a new rule asks for less sparsity than a layer has, which revives pruned weights."""
    for assignment, value in zip(assignments, values, strict=True):
        for tie, transform in zip(assignment.ties, assignment.transforms, strict=True):
            if not isinstance(transform, Pruning) or transform.scope == "global" or value is None:
                break
            if not transform.is_meta and transform.count_pruned() > count_to_prune(
                [transform], value
            ):
                warn(
                    f"{tie.name}: it has sparsity {transform.sparsity:.3g}, and {assignment.rule} "
                    f"now asks for {value:.3g}, so pruned weights return; give its schedule that "
                    "sparsity as initial."
                )
                return


def finishing_warnings(
    assignment: Assignment, present: Container[nn.Module], steps: int
) -> Iterator[str]:
    """Yield each way in which a rule fell short. `present` holds the model's training layers."""
    rule, layers = assignment.rule, assignment.owners
    for tie in assignment.ties:
        if tie.layers[0] not in present:
            yield f"{tie.name} was replaced after compress(), so {rule} has not acted on it."
    if shortfall := rule.shortfall(layers):
        hint = "" if steps else " It was never stepped: see attach()."
        if rule.needs_data:
            hint = " It moves only in calibrate(); call that at the end of its schedule."
        yield f"{rule} has not reached its target: after {steps} steps it has {shortfall}.{hint}"
    prunings = [t for layer in layers if isinstance(t := getattr(layer, rule.slot), Pruning)]
    if steps and prunings and not any(p.criterion.has_learned(p) for p in prunings):
        yield (
            f"{rule}: its criterion has learned nothing in {steps} steps, so magnitude "
            "chose the masks; attach() the optimizer, and see that gradients reach them."
        )


def unmet_targets(ties: Sequence[Tie]) -> Iterator[str]:
    """Yield a message if layers with no compressor, such as a copy's, are short of their rules."""
    pools: dict[Any, list[tuple[str, Pruning]]] = defaultdict(list)
    short = []
    for tie in ties:
        layer = cast(SparseLayer, tie.layers[0])
        for pruning in (p for p in layer.prunings() if p.target):
            pools[pruning.pool, pruning.target, pruning.scope].append((tie.name, pruning))
        for quantizer in map(if_enabled, (layer.quantization, layer.activation_quantizer)):
            if quantizer is not None and int(quantizer.bits) != quantizer.target_bits:
                short.append(
                    f"{tie.name or 'the model'}: is not yet at {quantizer.target_bits} bits"
                )
    for (_, target, _), pool in pools.items():
        prunings = [pruning for _, pruning in pool]
        pruned = sum(pruning.count_pruned() for pruning in prunings)
        if pruned < 0.99 * count_to_prune(prunings, target):
            sparsity = pruned / sum(pruning.mask.numel() for pruning in prunings)
            name = (pool[0][0] or "the model") + and_more(pool)
            short.insert(0, f"{name}: has sparsity {sparsity:.3g}, short of its rule's {target:g}")
    yield from (f"{message}. {_COPY_THE_MASKS}" for message in short[:1])


@torch.no_grad()
def stale_masks(ties: Sequence[Tie]) -> Iterator[str]:
    """Yield a message if a mask is hardly nearer than chance to what its criterion would choose."""
    for tie in ties:
        layer = cast(SparseLayer, tie.layers[0])
        pruning = if_enabled(layer.pruning)
        if pruning is None or layer.is_sharded or isinstance(pruning.criterion, Calibrated):
            continue
        chance = pruning.count_pruned() / pruning.mask.numel()
        units = pruning.mask.numel() / math.prod(pruning.pattern.unit_shape)
        if min(chance, 1 - chance) * units < _FEWEST_UNITS:
            continue
        fresh = pruning.ranked_afresh(layer.updated_matrix(), chance)
        agreement = 1 - count_nonzero(fresh & ~pruning.mask) / pruning.count_pruned()
        if agreement < chance + (1 - chance) / 4:
            yield (
                f"{tie.name or 'the model'}: its mask is stale, as it was chosen for other weights "
                f"than these. {_COPY_THE_MASKS}"
            )
            return


class FirstStepChecks:
    """Warns of two problems that show only in training: unmasked zeros, and bypassed layers."""

    def __init__(self, ties: Iterable[Tie]) -> None:
        self._unseen, self._times_compiled = {tie.name: tie for tie in ties}, times_compiled()
        self._unmasked_zeros = {
            name: zeros
            for name, tie in self._unseen.items()
            if (zeros := _unmasked_zeros(cast(SparseLayer, tie.layers[0]))) > _PRUNED_FROM
        }

    def check(self) -> None:
        for name, zeros in list(self._unmasked_zeros.items())[:1]:
            self._unmasked_zeros.clear()
            warn(
                f"{name or 'the model'}: {zeros:.0%} of its weights were zero, and training will "
                "fill them in; to keep them, add a Prune rule at that sparsity."
            )
        self._check_bypass()

    def _check_bypass(self) -> None:
        """Warn of a layer that never ran and yet has gradients: another module reads its weight."""
        if times_compiled() != self._times_compiled:  # a compiled call leaves no trace
            self._unseen.clear()
        for name, tie in list(self._unseen.items()):
            layers = cast(list[SparseLayer], tie.layers)
            if any(layer.was_called for layer in layers):
                del self._unseen[name]
            elif layers[0].weight.grad is not None:
                del self._unseen[name]
                layers[0].is_bypassed = True
                warn(
                    f"{name}: another module computes with its raw weight, so training does not "
                    "see it compressed; call the layer there, or use its effective_weight()."
                )


def _unmasked_zeros(layer: SparseLayer) -> float:
    if layer.prunings() or not layer.weight.requires_grad or layer.weight.is_meta:
        return 0.0
    kept = count_nonzero(layer.weight)
    return 1 - kept / layer.weight.numel() if kept else 0.0  # all zeros is an initialization
