"""Estimates how far each setting of a layer would move the model's output.

The estimate is the squared change in the layer's outputs, with each output and each token weighted
by its sensitivity. It takes errors to add up. That is enough to rank settings and layers; what a
whole plan really loses is measured.
"""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calibration.batch import Batch
from ..calibration.sensitivity import Sensitivity
from ..least_squares.conjugate_gradients import refine_
from ..least_squares.error_feedback import cholesky
from ..nn.kind import matrix_of
from ..quantization import GRIDS
from .input_statistics import InputStatistics, measure_inputs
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


class ErrorModel:
    """Measures a model whose layers in `roles` are training layers with nothing applied yet."""

    def __init__(self, roles: Roles, names: Sequence[str], batches: Sequence[Batch]) -> None:
        self._is_causal_lm, self._ties = roles.is_causal_lm, roles.ties
        layers: list[Any] = [layer for name in names for layer in roles.ties[name].layers]
        layers = [layer for layer in layers if not (layer.kind.is_stack or layer.is_opaque)]
        self._sensitivity = Sensitivity()
        self._sensitivity.measure_(batches, layers)
        products = [layer for layer in layers if not layer.kind.takes_indices]
        self._inputs = measure_inputs(batches, products, self._sensitivity)
        harms = [*filter(None, map(self._harm_of_removal, names))]
        self._typical_harm = statistics.median(harms or [1.0])

    @torch.no_grad()
    def errors(self, name: str, settings: Sequence[Setting]) -> dict[Setting, float]:
        weight, uses = self._sample(name)
        if not uses:  # no gradient reached it, so it is taken to matter as a typical layer does
            level = self._typical_harm / max(float(weight.square().sum()), 1e-30)
            inputs = InputStatistics(torch.ones(weight.shape[1]), squared_range=64.0)
            uses = [_Use(torch.full((len(weight),), level), inputs)]
        errors = dict.fromkeys(settings, 0.0)
        for use in uses:
            fit = _Fit(weight, use, {setting.sparsity for setting in settings})
            for setting in settings:
                kept, error = fit.pruned[setting.sparsity]
                errors[setting] += error + self._rounding_error(kept, setting, fit)
        return errors

    def _rounding_error(self, weight: Tensor, setting: Setting, fit: "_Fit") -> float:
        """Return the error of rounding a pruned or whole weight, and its inputs."""
        error, use = 0.0, fit.use
        if setting.bits:
            rule = setting.quantize_rule(self._is_causal_lm)
            options = {"group_size": rule.group_size, "symmetric": rule.symmetric}
            grid = GRIDS.parse(rule.grid or "default", **options)
            change = grid.fake_quantize(weight, setting.bits, weight != 0, None) - weight
            # A sparse row has too few weights left to make up for one another.
            is_compensated = setting.is_calibrated and not setting.sparsity
            error += use.harm_of(change * fit.uncancelled if is_compensated else change)
        if setting.activation_bits:
            noise = use.inputs.squared_range / (2**setting.activation_bits - 1) ** 2 / 12
            error += float(use.outputs @ weight.square().sum(1)) * noise
        return error

    def _harm_of_removal(self, name: str) -> float:
        weight, uses = self._sample(name)
        return sum(use.harm_of(weight) for use in uses)

    def _sample(self, name: str) -> tuple[Tensor, list[_Use]]:
        """Return some rows of a weight, and its uses, scaled so that those rows stand for all."""
        layers: list[Any] = self._ties[name].layers
        matrix, uses = matrix_of(layers[0]).detach(), []
        stride = -(-len(matrix) // _ROWS)
        weight = matrix[::stride].float().cpu().contiguous()
        for layer in layers:
            if (outputs := self._sensitivity.of_outputs(layer)) is None:
                continue
            outputs = (outputs * (self._sensitivity.of_layer(layer) or 0.0)).cpu()
            if layer.kind.takes_indices:  # its outputs are the columns, of any one row
                shares = torch.full((len(weight),), 1 / len(weight))
                uses.append(_Use(shares, InputStatistics(outputs)))
            elif layer in self._inputs:
                # The sum over each stretch of rows, since a few rows may hold all the sensitivity.
                sums = torch.stack([part.sum() for part in outputs.split(stride)])
                uses.append(_Use(sums, self._inputs[layer]))
        return weight, uses


class _Fit:
    """What calibration could make of some rows, as far as their inputs are correlated.

    `pruned` has the refitted rows and their error at each sparsity. `uncancelled` is the share of a
    rounding error in each column that the columns rounded later cannot make up for.
    """

    def __init__(self, weight: Tensor, use: _Use, sparsities: set[float]) -> None:
        self.use, self.pruned = use, {0.0: (weight, 0.0)}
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
