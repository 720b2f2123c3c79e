"""How much an error in each layer's outputs, and at each token, moves the model's output.

It is the diagonal of the Gauss-Newton matrix, from one random probe for each row of the output. No
labels are needed, and no weight gets a gradient.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..distributed.ddp import Replicas
from ..model.batches import Padding, first_tensor, logits_in, only_input
from ..model.rollback import restoring
from ..nn import SparseLayer
from ..utils.errors import warn
from ..utils.paging import paged, will_use
from ..utils.progress import tracked
from .batch import Batch

_FLOOR = 0.1  # this share of the mean is added, since other data may use what these batches do not
_VALUES_AT_ONCE = 1 << 20  # a language model's logits are too many to copy whole
_NO_BACKWARD = (
    "{}: its backward pass failed ({}), so calibration counts all outputs and tokens alike, which "
    "is a little less accurate."
)


class Sensitivity:
    """The estimates for each layer. One that no gradient reaches has none, so is unweighted."""

    def __init__(self) -> None:
        self._outputs: dict[nn.Module, Tensor] = {}
        self._tokens: dict[nn.Module, dict[Batch, Tensor]] = {}  # by batch; of the first call
        self.input_variances: dict[nn.Module, Tensor] = {}  # averaged over the batches

    def measure_(self, batches: Sequence[Batch], layers: Sequence[nn.Module]) -> None:
        model, generator = batches[0].model, torch.Generator().manual_seed(0)
        anchor = torch.zeros((), requires_grad=True)  # added to outputs, to give them gradients

        def watch(batch: Batch, layer: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
            rows = batch.input_rows(layer, only_input(args, kwargs).detach()).float()
            if len(rows) and not layer.kind.takes_indices:
                variance = (rows - rows.mean(0) if len(rows) > 1 else rows).square().mean(0)
                earlier = self.input_variances.get(layer, 0)
                self.input_variances[layer] = variance / len(batches) + earlier
            output = output + anchor
            if output.requires_grad:
                counts = list(map(int, args[1])) if layer.kind.is_stack else None
                output.register_hook(partial(self._add_gradient, batch, layer, counts))
            return output

        with restoring(model.parameters(), "requires_grad"), torch.enable_grad():
            model.requires_grad_(False)
            for batch in tracked("Measuring sensitivity", batches):
                with ExitStack() as hooks:
                    hook = partial(watch, batch)
                    for layer in layers:
                        hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
                    probe = probe_of(batch.run(), batch.padding, generator)
                if probe is not None:
                    try:
                        torch.autograd.grad(probe.edge, anchor, probe.gradient, allow_unused=True)
                    except RuntimeError as error:
                        self._outputs.clear()
                        self._tokens.clear()
                        warn(
                            _NO_BACKWARD.format(type(model).__name__, str(error).partition(":")[0])
                        )
                        break
        for layer, outputs in list(self._outputs.items()):
            if not 0 < float(outputs.sum()) < torch.inf:
                del self._outputs[layer], self._tokens[layer]

    def all_reduce_(self, layers: Sequence[SparseLayer], replicas: Replicas) -> None:
        """Average the estimates over the ranks. Token weights stay on their own rank."""
        estimates = self._outputs, self.input_variances
        for layer in layers:
            will_use(layer)
            matrix = layer.matrix()
            for found, size in zip(estimates, matrix.shape, strict=True):
                known = matrix.new_full((1,), layer in found, dtype=torch.float32)
                sums = replicas.sum_(torch.cat([known, found.get(layer, known.new_zeros(size))]))
                if sums[0]:
                    found[layer] = sums[1:] / sums[0]

    def of_layer(self, layer: nn.Module) -> float | None:
        return float(self._outputs[layer].mean()) if layer in self._outputs else None

    def of_outputs(self, layer: nn.Module) -> Tensor | None:
        """Return the sensitivity of each of the layer's outputs, relative to their mean."""
        outputs = self._outputs.get(layer)
        return None if outputs is None else outputs / outputs.mean() + _FLOOR

    def relative_to_mean_token(self, layer: nn.Module) -> dict[Batch, Tensor]:
        """Return the sensitivity of each batch's tokens, over the mean of all."""
        if (by_batch := self._tokens.get(layer)) is None:
            return {}
        mean = torch.cat(list(by_batch.values())).mean().clamp(min=1e-37)
        return {batch: tokens / mean for batch, tokens in by_batch.items()}

    def of_tokens(self, layers: Sequence[nn.Module]) -> dict[Batch, Tensor]:
        """Return weights for each batch's tokens. A square root damps the estimate's noise."""
        known = [*filter(None, map(self.relative_to_mean_token, layers))]
        return {
            batch: torch.stack([tokens[batch] for tokens in known]).mean(0).add_(_FLOOR).sqrt_()
            for batch in (known[0] if known else ())
            if all(batch in tokens for tokens in known)
        }

    def _add_gradient(
        self, batch: Batch, layer: nn.Module, counts: list[int] | None, grad: Tensor
    ) -> None:
        """`counts` is for a stack of experts, in which each one's rows meet only its own tokens."""
        squares = batch.output_rows(layer, grad).float().square()
        sums = torch.cat([part.sum(0) for part in squares.split(counts or [len(squares)])])
        self._outputs[layer] = sums + self._outputs.get(layer, 0)
        self._tokens.setdefault(layer, {})[batch] = squares.sum(1)


class Probe(NamedTuple):
    """Where a backward pass starts, and with what. It does not keep the output in memory."""

    edge: GradientEdge
    gradient: Tensor


def probe_of(output: Any, padding: Padding, generator: torch.Generator) -> Probe | None:
    """Return a random unit vector for each output row, or None if no gradient can flow."""
    named = logits_in(output) if isinstance(output, Mapping) or hasattr(output, "logits") else []
    tensor = named[0] if named else first_tensor(output)
    if tensor is None:
        is_loss = isinstance(output, Tensor) and output.requires_grad
        return Probe(get_gradient_edge(output), torch.ones_like(output)) if is_loss else None
    if not (rows := padding.tokens("logits", tensor)).requires_grad:
        return None
    gradient, count = paged(rows.new_empty(rows.shape)), max(1, _VALUES_AT_ONCE // rows.shape[1])
    for piece, target in zip(rows.detach().split(count), gradient.split(count), strict=True):
        direction = torch.randn(piece.shape, generator=generator).to(piece.device)
        if named and piece.shape[1] > 1:  # drawn from the Fisher information of the softmax
            chances = piece.float().softmax(1)
            direction *= chances.sqrt()
            direction.addcmul_(chances, direction.sum(1, keepdim=True), value=-1)
        target.copy_(torch.nn.functional.normalize(direction))
    return Probe(get_gradient_edge(rows), gradient)
