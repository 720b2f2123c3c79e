"""Estimates how far each setting of a layer would move the model's output.

The estimate is the squared change in the layer's outputs, with each output and each token weighted
by its sensitivity. It takes errors to add up. That is enough to rank settings and layers; what a
whole plan really loses is measured.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calibration.batch import Batch
from ..calibration.sensitivity import Sensitivity
from ..least_squares.conjugate_gradients import refine_
from ..least_squares.error_feedback import cholesky
from ..nn.kind import matrix_of
from ..quantization import GRIDS
from ..utils.progress import tracked
from .input_statistics import InputStatistics, measure_inputs, passes_for
from .roles import Roles
from .settings import Setting

_ROWS = 64  # of each weight, which stand for all of its rows
_RIDGE = 0.05  # the share of each input that is taken to be unlike all others on new data
_FIRST_SPARSITIES = {0.4, 0.6, 0.7}  # pruning in one jump would overstate the error


class _Use(NamedTuple):
    """How errors in one weight reach the output, through one of the layers that share it."""

    outputs: Tensor  # the sensitivity of each row
    inputs: InputStatistics

    def harm_of(self, change: Tensor) -> float:
        """Return the error of a change to the weight that nothing makes up for."""
        return float(self.outputs @ change.square() @ self.inputs.mean_squares)


def estimate_errors(
    roles: Roles, options: Mapping[str, Sequence[Setting]], batches: Sequence[Batch]
) -> dict[str, dict[Setting, float]]:
    """Return the error of each weight's options, in a model of training layers that do nothing."""
    layers = {name: _measurable(roles.ties[name].layers) for name in options}
    sensitivity = Sensitivity()
    sensitivity.measure_(batches, [layer for own in layers.values() for layer in own])
    products = {n: [m for m in own if not m.kind.takes_indices] for n, own in layers.items()}
    errors, harms = {}, []
    for names in passes_for(products):
        inputs = measure_inputs(batches, [m for n in names for m in products[n]], sensitivity)
        for name in tracked("Estimating", names):
            weight, uses = _sample(roles.ties[name].layers, sensitivity, inputs)
            if uses:
                errors[name] = _errors(weight, uses, options[name], roles.is_causal_lm)
                harms.append(sum(use.harm_of(weight) for use in uses))
        inputs.clear()  # before the next are allocated

    # A weight that no gradient has reached is taken to matter as a typical one does.
    typical = statistics.median([*filter(None, harms)] or [1.0])
    for name in options.keys() - errors.keys():
        weight, _ = _sample(roles.ties[name].layers, sensitivity, {})
        outputs = torch.full((len(weight),), typical / max(float(weight.square().sum()), 1e-30))
        use = _Use(outputs, InputStatistics(torch.ones(weight.shape[1]), squared_range=64.0))
        errors[name] = _errors(weight, [use], options[name], roles.is_causal_lm)
    return {name: errors[name] for name in options}


def _measurable(layers: Sequence[Any]) -> list[Any]:
    return [layer for layer in layers if not (layer.kind.is_stack or layer.is_opaque)]


def _sample(
    layers: Sequence[Any], sensitivity: Sensitivity, inputs: Mapping[Any, InputStatistics]
) -> tuple[Tensor, list[_Use]]:
    """Return some rows of a weight, and its uses, scaled so that those rows stand for all."""
    matrix, uses = matrix_of(layers[0]).detach(), []
    stride = -(-len(matrix) // _ROWS)
    weight = matrix[::stride].float().cpu().contiguous()
    for layer in layers:
        if (outputs := sensitivity.of_outputs(layer)) is None:
            continue
        outputs = (outputs * (sensitivity.of_layer(layer) or 0.0)).cpu()
        if layer.kind.takes_indices:  # its outputs are the columns, of any one row
            uses.append(_Use(torch.full((len(weight),), 1 / len(weight)), InputStatistics(outputs)))
        elif layer in inputs:
            # The sum over each stretch of rows, since a few rows may hold all the sensitivity.
            sums = torch.stack([part.sum() for part in outputs.split(stride)])
            uses.append(_Use(sums, inputs[layer]))
    return weight, uses


def _errors(
    weight: Tensor, uses: Sequence[_Use], settings: Sequence[Setting], is_causal_lm: bool
) -> dict[Setting, float]:
    errors = dict.fromkeys(settings, 0.0)
    for use in uses:
        fit = _Fit(weight, use, {setting.sparsity for setting in settings})
        for setting in settings:
            kept, error = fit.pruned[setting.sparsity]
            if setting.bits:
                change = _rounded(kept, setting, is_causal_lm) - kept
                # A sparse row has too few weights left to make up for one another.
                is_compensated = setting.is_calibrated and not setting.sparsity
                error += use.harm_of(change * fit.uncancelled if is_compensated else change)
            if setting.activation_bits:
                noise = use.inputs.squared_range / (2**setting.activation_bits - 1) ** 2 / 12
                error += float(use.outputs @ kept.square().sum(1)) * noise
            errors[setting] += error
    return errors


def _rounded(weight: Tensor, setting: Setting, is_causal_lm: bool) -> Tensor:
    rule = setting.quantize_rule(is_causal_lm)
    grid = GRIDS.parse(rule.grid or "default", group_size=rule.group_size, symmetric=rule.symmetric)
    return grid.fake_quantize(weight, setting.bits, weight != 0, None)


class _Fit:
    """What calibration could make of some rows, as far as their inputs are correlated.

    `pruned` has the refitted rows and their error at each sparsity. `uncancelled` is the share of a
    rounding error in each column that the columns rounded later cannot make up for.
    """

    def __init__(self, weight: Tensor, use: _Use, sparsities: set[float]) -> None:
        self.pruned = {0.0: (weight, 0.0)}
        sizes, gram = use.inputs.mean_squares, use.inputs.gram
        norms = (sizes + 1e-10 * (float(sizes.mean()) or 1.0)).sqrt()
        gram = torch.eye(len(norms)) if gram is None else gram / norms / norms[:, None]
        gram.mul_(1 - _RIDGE).diagonal().fill_(1)
        self.uncancelled = cholesky(gram).diagonal().clone()

        original = weight * norms
        fitted, wanted = original, original @ gram
        steps = sparsities | {first for first in _FIRST_SPARSITIES if first < max(sparsities)}
        for sparsity in sorted(steps - {0}):
            harms = fitted.square() * use.outputs[:, None]
            mask = harms > harms.flatten().kthvalue(max(1, round(sparsity * harms.numel()))).values
            fitted = refine_(fitted * mask, gram, wanted, mask)
            errors = torch.linalg.vecdot((change := fitted - original) @ gram, change)
            self.pruned[sparsity] = fitted / norms, float(use.outputs @ errors)
