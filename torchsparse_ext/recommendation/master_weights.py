"""The float32 tensors that an optimizer steps on, in place of a model's parameters.

Steps as small as distillation's would vanish in 16 bits. And Adam moves every weight about equally
far, which shakes a layer's output most through the inputs with a large mean or spread. So a linear
layer's masters are its weight and bias as they would be for centred inputs of like size.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..calibration.batch import Batch
from ..model.batches import only_input
from ..nn import SparseLayer
from ..nn.kind import bias_of


class MasterWeights:
    """Has one of `tensors` for each parameter that trains. `layers` may be standardized."""

    @torch.no_grad()
    def __init__(
        self, model: nn.Module, layers: Collection[SparseLayer], batches: Sequence[Batch]
    ) -> None:
        self._masters = {p: p.detach().float() for p in model.parameters() if p.requires_grad}
        uses = Counter[Tensor](p for _, p in model.named_parameters(remove_duplicate=False))
        layers = [m for m in layers if _is_linear(m) and m.weight in self._masters]
        moments = _input_moments([m for m in layers if uses[m.weight] == 1], batches)
        self._layers = [_Standardized(m, own, self._masters) for m, own in moments.items()]
        self._standardized = {p for layer in self._layers for p in layer.parameters}
        self.tensors = list(self._masters.values())

    def take_gradients_(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, list(self._masters), allow_unused=True)
        for master, gradient in zip(self.tensors, gradients, strict=True):
            master.grad = None if gradient is None else gradient.float().contiguous()
        for layer in self._layers:
            layer.centre_gradient_()

    @torch.no_grad()
    def update_model_(self) -> None:
        for layer in self._layers:
            layer.update_()
        for parameter, master in self._masters.items():
            if parameter.dtype is not master.dtype and parameter not in self._standardized:
                parameter.copy_(master)


class _Standardized:
    """Replaces one layer's entries in `masters`, given its inputs' means and mean squares."""

    def __init__(self, layer: Any, moments: Tensor, masters: dict[Any, Tensor]) -> None:
        self._layer, self._mask, bias = layer, layer.combined_mask(), bias_of(layer)
        mean, squares = moments
        self._mean = mean if bias in masters else None  # only a bias can make up for it
        spreads = squares if self._mean is None else (squares - mean.square()).clamp(min=0)
        typical = spreads.median().clamp(min=1e-30)
        self._scales = (2 * typical / (spreads + typical)).sqrt().clamp(min=1e-4)

        weight = layer.matrix().float() * (1 if self._mask is None else self._mask)
        master = layer.kind.from_matrix(weight / self._scales, layer.weight.shape)
        self._weight = masters[layer.weight] = master.contiguous()
        self.parameters = [layer.weight]
        if self._mean is not None:
            # A step of the bias moves an output as far as those of its row's weights together.
            row_length = weight.count_nonzero() / len(weight)
            self._bias_scale = (typical * row_length).sqrt().clamp(min=1)
            self._bias = masters[bias] = (masters[bias] + weight @ mean) / self._bias_scale
            self.parameters.append(bias)

    def centre_gradient_(self) -> None:
        """Adam ignores the scale of a gradient, so only its mean needs changing."""
        if self._mean is None or self._weight.grad is None or self._bias.grad is None:
            return
        gradient = self._layer.kind.to_matrix(self._weight.grad)
        gradient.addr_(self._bias.grad, self._mean, alpha=-1)
        if self._mask is not None:
            gradient.mul_(self._mask)

    def update_(self) -> None:
        layer, master = self._layer, self._layer.kind.to_matrix(self._weight)
        torch.mul(master, self._scales, out=layer.matrix())
        if self._mean is not None:
            layer.bias.copy_(self._bias * self._bias_scale - master @ (self._mean * self._scales))


def _is_linear(layer: SparseLayer) -> bool:
    is_plain = not (layer.is_opaque or layer.kind.is_stack or layer.kind.takes_indices)
    return is_plain and isinstance(layer.weight, nn.Parameter) and layer.weight.dim() == 2


def _input_moments(layers: Sequence[Any], batches: Sequence[Batch]) -> dict[Any, Tensor]:
    """Return the mean and the mean square of the inputs of each layer that is reached."""
    found: dict[Any, list[Tensor]] = defaultdict(list)

    def record(batch: Batch, layer: Any, args: Any, kwargs: Any) -> None:
        if len(rows := batch.input_rows(layer, only_input(args, kwargs)).float()):
            found[layer].append(torch.stack([rows.mean(0), rows.square().mean(0)]))

    for batch in batches:
        with ExitStack() as hooks:
            for layer in layers:
                hook = partial(record, batch)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            batch.run()
    means = {layer: torch.stack(calls).mean(0) for layer, calls in found.items()}
    return {layer: moments for layer, moments in means.items() if moments.isfinite().all()}
