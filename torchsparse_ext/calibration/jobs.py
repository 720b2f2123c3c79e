"""The pruning and rounding that calibration does to one weight, once it has the statistics."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..least_squares.moments import Moments, Regression
from ..model.modules import first_names
from ..nn import SparseLayer
from ..nn.kind import bias_of
from ..pruning import Calibrated, Pruning, PruningRequest, StructuredPruning, choose_masks
from ..quantization import CalibratedRounding, WeightQuantizer


@dataclass(eq=False)
class Job:
    """The work on one weight. `layers` share it, and the first of them owns its transforms."""

    name: str
    layers: list[SparseLayer]
    # The sparsity for each mask; also for pruned rows of the layer before, to make up for them.
    sparsities: dict[Pruning, float] = field(default_factory=dict)
    bits: int = 0  # the bit width to quantize to, or 0

    @property
    def owner(self) -> SparseLayer:
        return self.layers[0]

    @property
    def products(self) -> list[SparseLayer]:
        """The layers whose weight is known to multiply their input, which embeddings' does not."""
        return [m for m in self.layers if not (m.kind.takes_indices or m.is_opaque)]

    @property
    def measured_layer(self) -> SparseLayer:
        """The layer that stands for the job: its first product, or else its embedding."""
        return (self.products or self.layers)[0]

    @property
    def criteria(self) -> list[Calibrated]:
        return [cast(Calibrated, pruning.criterion) for pruning in self.sparsities]

    @property
    def needs_gram(self) -> bool:
        return bool(self.bits) or any(criterion.needs_gram for criterion in self.criteria)

    @property
    def needs_targets(self) -> bool:
        """Whether to aim at the original model's outputs, and so correct earlier layers.

        A tied weight serves other layers too, and a grouped convolution's groups share statistics.
        The original model may have sent other tokens to an expert.
        """
        is_plain = self.layers == self.products[:1] and getattr(self.owner, "groups", 1) == 1
        is_plain &= not self.owner.kind.is_stack
        return is_plain and any(method.needs_targets for method in self._methods)

    @property
    def needs_sensitivity(self) -> bool:
        return any(method.needs_sensitivity for method in self._methods)

    def masked_weight(self) -> Tensor:
        """Return a float32 [outputs, inputs] copy of the weight, masked but not quantized."""
        return self.owner.updated_matrix().float() * _mask_of(self.owner)

    def state(self) -> list[Tensor]:
        """Return every tensor that `finish_` writes to."""
        layer = self.owner
        values = [layer.weight, bias_of(layer)] if self.needs_gram else []
        masks = [pruning.mask for pruning in self.sparsities if pruning in layer.prunings()]
        bits = layer.quantization.bits if self.bits and layer.quantization else None
        return [tensor for tensor in (*values, *masks, bits) if tensor is not None]

    def finish_(self, moments: Moments | None, importance: Tensor | None) -> None:
        """Prune and round the weight. With no `moments`, all inputs are taken to count the same."""
        layer = self.owner
        before, weight = layer.updated_matrix(), self.masked_weight()
        bias = bias_of(layer) if moments and self in moments.targets else None  # if it is fitted
        data = moments.regression(self, importance, centred=bias is not None) if moments else None

        # Whole rows and heads are pruned first, so that the finer patterns fit what is left.
        for pruning in sorted(self.sparsities, key=lambda p: not isinstance(p, StructuredPruning)):
            weight = self._prune_(pruning, weight, data)
        if self.bits:
            weight = self._round_(weight, data)
        if self.needs_gram:
            raw = layer.matrix()
            weight = torch.where(_mask_of(layer), weight - (before - raw), raw)
            layer.weight.copy_(layer.kind.from_matrix(weight, layer.weight.shape))
        if moments and bias is not None:
            final = layer.kind.to_matrix(layer.effective_weight()).float()
            bias.copy_(moments.best_bias(self, final))

    def _prune_(self, pruning: Pruning, weight: Tensor, data: Regression | None) -> Tensor:
        layer, sparsity, start = self.owner, self.sparsities[pruning], pruning.mask.clone()
        is_own, kept = pruning in layer.prunings(), _mask_of(layer).clone()
        present = pruning.count_pruned() / start.numel()

        def rank(scores: Tensor, sparsity: float) -> Tensor:
            if is_own:
                pruning.mask.copy_(start)
                pruning.mask.copy_(next(choose_masks([(pruning, scores)], sparsity))[1])
            return _mask_of(layer).clone()

        if data is None:
            return weight * rank(weight, sparsity)
        request = PruningRequest(pruning.pattern, kept, min(present, sparsity), sparsity, rank)
        return cast(Calibrated, pruning.criterion).solve(weight, data, request) * _mask_of(layer)

    def _round_(self, weight: Tensor, data: Regression | None) -> Tensor:
        quantizer, mask = cast(WeightQuantizer, self.owner.quantization), _mask_of(self.owner)
        quantizer.set_(self.bits)
        solve = partial(self._rounding.solve, grid=quantizer.grid, bits=self.bits)
        if (order := self.owner.group_order()) is None:
            return solve(weight, mask, data)
        if data is not None and data.gram is not None:
            cross = None if data.cross is None else data.cross[:, order]
            mean_squares, gram = data.mean_squares[order], data.gram[order][:, order]
            data = data._replace(mean_squares=mean_squares, gram=gram, cross=cross)
        return solve(weight[:, order], mask[:, order], data)[:, order.argsort()]

    @property
    def _methods(self) -> Sequence[Calibrated | CalibratedRounding]:
        return [*self.criteria, self._rounding] if self.bits else self.criteria

    @property
    def _rounding(self) -> CalibratedRounding:
        return cast(Any, self.owner.quantization).rounding


class Jobs(dict[nn.Module, Job]):
    """The jobs that the rules ask for, each under the first layer of its weight."""

    def __init__(self, model: nn.Module) -> None:
        self._names = first_names(model)

    def of(self, layers: Sequence[Any]) -> Job:
        """Return the job for the weight that `layers` share, adding one if there is none yet."""
        return self.setdefault(layers[0], Job(self._names[layers[0]], list(layers)))


def _mask_of(layer: SparseLayer) -> Tensor:
    mask = layer.combined_mask()
    return torch.ones_like(layer.matrix(), dtype=torch.bool) if mask is None else mask
