"""Estimates how far each setting of a layer would move the model's output.

The estimate is the squared change in the layer's outputs, each weighted by its sensitivity. It
takes inputs to be uncorrelated, and errors to add up. That is enough to rank settings and layers;
what a whole plan really loses is measured.
"""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..calibration.allocation import SENSITIVITY_EXPONENT
from ..calibration.batch import Batch
from ..calibration.sensitivity import Sensitivity
from ..model.batches import only_input
from ..nn.kind import matrix_of
from ..quantization import GRIDS
from .roles import Roles
from .settings import Setting

_ROWS = 256  # of each weight, which stand for all of its rows
_CALIBRATED_ROUNDING = 0.4  # the share of a rounding error that calibration does not cancel


class _Use(NamedTuple):
    """How errors in one weight reach the output, through one of the layers that share it."""

    outputs: Tensor  # the sensitivity of each row
    inputs: Tensor  # the variance of each column's input
    squared_range: float  # of a token's inputs, over which they would be rounded


class ErrorModel:
    """Measures a model whose layers in `roles` are training layers with nothing applied yet."""

    def __init__(self, roles: Roles, names: Sequence[str], batches: Sequence[Batch]) -> None:
        self._is_causal_lm, self._ties = roles.is_causal_lm, roles.ties
        layers: list[Any] = [layer for name in names for layer in roles.ties[name].layers]
        layers = [layer for layer in layers if not (layer.kind.is_stack or layer.is_opaque)]
        self._sensitivity, self._ranges = Sensitivity(), dict[nn.Module, list[float]]()
        with ExitStack() as hooks:
            for layer in (layer for layer in layers if not layer.kind.takes_indices):
                hook = layer.register_forward_pre_hook(self._note_range, with_kwargs=True)
                hooks.enter_context(hook)
            self._sensitivity.measure_(batches, layers)
        self._typical = statistics.median(
            [*filter(None, map(self._sensitivity_of, names))] or [1.0]
        )
        harms = [self._harm_of_removal(name) for name in names]
        self._typical_harm = statistics.median([harm for harm in harms if harm] or [1.0])

    @torch.no_grad()
    def errors(self, name: str, settings: Sequence[Setting]) -> dict[Setting, float]:
        weight, uses = self._sample(name)
        if not uses:  # no gradient reached it, so it is taken to matter as a typical layer does
            level = self._typical_harm / max(float(weight.square().sum()), 1e-30)
            uses = [_Use(torch.full((len(weight),), level), torch.ones(weight.shape[1]), 64.0)]
        costs = _costs(uses)
        # Sensitivity describes small errors. Those of pruning are large, and follow it less.
        relative = (self._sensitivity_of(name) or self._typical) / self._typical
        damping = relative ** (SENSITIVITY_EXPONENT - 1)
        return {s: self._error(weight, costs, uses, s, damping) for s in settings}

    def _error(
        self, weight: Tensor, costs: Tensor, uses: list[_Use], setting: Setting, damping: float
    ) -> float:
        error, mask = 0.0, None
        if setting.sparsity:
            harms = (weight.square() * costs).flatten()
            count = max(1, round(setting.sparsity * len(harms)))
            mask = (harms > harms.kthvalue(count).values).view(weight.shape)
            error += (
                float(harms[~mask.flatten()].sum()) * damping * _factor_for_refit(setting.sparsity)
            )
            weight = weight * mask
        if setting.bits:
            rule = setting.quantize_rule(self._is_causal_lm)
            options = {"group_size": rule.group_size, "symmetric": rule.symmetric}
            grid = GRIDS.parse(rule.grid or "default", **options)
            change = grid.fake_quantize(weight, setting.bits, mask, None) - weight
            share = _CALIBRATED_ROUNDING if setting.is_calibrated else 1
            error += float((change.square() * costs).sum()) * share
        for use in uses if setting.activation_bits else ():
            noise = use.squared_range / (2**setting.activation_bits - 1) ** 2 / 12
            error += float(use.outputs @ weight.square().sum(1)) * noise
        return error

    def _sensitivity_of(self, name: str) -> float | None:
        return self._sensitivity.of_layer(self._ties[name].layers[0])

    def _harm_of_removal(self, name: str) -> float:
        weight, uses = self._sample(name)
        return float((weight.square() * _costs(uses)).sum()) if uses else 0.0

    def _sample(self, name: str) -> tuple[Tensor, list[_Use]]:
        """Return some rows of a weight, and its uses, scaled so that those rows stand for all."""
        layers: list[Any] = self._ties[name].layers
        matrix, uses = matrix_of(layers[0]), []
        stride = -(-len(matrix) // _ROWS)
        weight = matrix[::stride].float().cpu().contiguous()
        for layer in layers:
            if (outputs := self._sensitivity.of_outputs(layer)) is None:
                continue
            outputs = (outputs * (self._sensitivity.of_layer(layer) or 0.0)).cpu()
            if layer.kind.takes_indices:  # its outputs are the columns, of any one row
                uses.append(_Use(torch.full((len(weight),), 1 / len(weight)), outputs, 0.0))
            else:
                # The sum over each stretch of rows, since a few rows may hold all the sensitivity.
                sums = torch.stack([part.sum() for part in outputs.split(stride)])
                inputs = self._sensitivity.input_variances[layer].cpu()
                uses.append(_Use(sums, inputs, statistics.fmean(self._ranges[layer])))
        return weight, uses

    def _note_range(self, layer: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        def ranges(tokens: Tensor) -> Tensor:
            found = tokens.amax(-1, keepdim=True).float() - tokens.amin(-1, keepdim=True)
            self._ranges.setdefault(layer, []).append(float(found.square().mean()))
            return tokens

        if (input := only_input(args, dict(kwargs)).detach()).numel():
            layer.kind.by_token(ranges, input)


def _costs(uses: Sequence[_Use]) -> Tensor:
    """Return the cost of a unit of squared change in each weight."""
    return torch.stack([use.outputs.outer(use.inputs) for use in uses]).sum(0)


def _factor_for_refit(sparsity: float) -> float:
    """Return the error that refit leaves, over the estimate: more, the fewer weights are kept.

    It follows what DistilBERT and MiniLM lose from 70% to 95% sparsity, beside their rounding.
    """
    return 0.125 / (1 - 0.95 * sparsity)
