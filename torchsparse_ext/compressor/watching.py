"""What the compressor looks out for while the user's loop runs."""

import warnings
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from ..distributed import Layout, count_nonzero
from ..nn import SparseLayer
from ..nn.compilations import times_compiled
from ..nn.sharded import matrix_layout
from ..survey import Tie

# Above what ternary rounding leaves, so more likely the work of an earlier round of pruning.
_PRUNED_FROM = 0.48


class GradientWatch:
    """Hands each step's weight and gradient to the criteria that score by them.

    Both are caught in the backward pass: when a step is counted, the weight has already moved, and
    the gradient may have been dropped. Until the optimizer has stepped, the gradient is still to be
    averaged, unscaled or clipped in place. Then it is copied, unless the step has been counted
    already, since `zero_grad(set_to_none=False)` may come first.
    """

    def __init__(self, layers: Iterable[SparseLayer]) -> None:
        self._layers = [
            layer
            for layer in layers
            if any(p.criterion.observes_gradients for p in layer.prunings())
        ]
        self._caught: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._applied: dict[int, Tensor] = {}
        self._step_hook: RemovableHandle | None = None  # only from a backward pass to `deliver`
        self._hooks: dict[SparseLayer, RemovableHandle] = {}
        for layer in self._layers:
            self._watch(layer)

    def follow(self, layer: SparseLayer) -> None:
        """Moves to the weight that the layer has now."""
        if layer in self._hooks:
            self._hooks[layer].remove()
            self._watch(layer)

    @torch.no_grad()
    def deliver(self) -> None:
        for layer in self._layers:
            weight, grad = self._caught.pop(id(layer.weight), (layer.weight, None))
            grad = grad if layer.weight.grad is None else layer.weight.grad
            if (grad := self._applied.get(id(layer.weight), grad)) is not None:
                own, layout = Layout.of(weight), matrix_layout(layer)
                matrices = [layer.kind.to_matrix(own.piece(t).to_dense()) for t in (weight, grad)]
                for pruning in layer.prunings():
                    piece = pruning.piece(layout) if layer.is_sharded else pruning
                    pruning.criterion.observe(piece, *matrices)
        self._forget()

    def remove(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._layers = []
        self._forget()

    def _forget(self) -> None:
        if self._step_hook is not None:
            self._step_hook.remove()
        self._caught, self._applied, self._step_hook = {}, {}, None

    def _watch(self, layer: SparseLayer) -> None:
        if (weight := layer.weight).requires_grad:
            self._hooks[layer] = weight.register_post_accumulate_grad_hook(self._catch)
            # `to_empty` swaps a sharded weight's insides, and autograd then forgets its hooks.
            weight._post_accumulate_grad_hooks = weight._post_accumulate_grad_hooks

    def _catch(self, weight: Tensor) -> None:
        self._caught[id(weight)] = (weight.detach().clone(), weight.grad)
        self._applied.pop(id(weight), None)
        if self._step_hook is None:  # for all optimizers, and so run after an attached one's own
            copy = partial(self._copy_applied, weakref.ref(self))
            self._step_hook = register_optimizer_step_post_hook(copy)

    @staticmethod
    def _copy_applied(watch: "weakref.ref[GradientWatch]", optimizer: Optimizer, *_: Any) -> None:
        if (self := watch()) is None:
            return
        for weight in (p for group in optimizer.param_groups for p in group["params"]):
            if id(weight) in self._caught and weight.grad is not None:
                self._applied[id(weight)] = weight.grad.detach().clone()


class FirstStepWatch:
    """Warns of what shows once training has begun, and would otherwise go unnoticed."""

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
            warnings.warn(
                f"{name or 'the model'}: {zeros:.0%} of its weights were zero, and training will "
                "fill them in; to keep them, add a Prune rule at that sparsity.",
                stacklevel=2,
            )
        self._check_bypass()

    def _check_bypass(self) -> None:
        """A layer that never ran, yet has gradients, is read by another module."""
        if times_compiled() != self._times_compiled:  # a compiled call leaves no trace
            self._unseen.clear()
        for name, tie in list(self._unseen.items()):
            layers = cast(list[SparseLayer], tie.layers)
            if any(layer.was_called for layer in layers):
                del self._unseen[name]
            elif layers[0].weight.grad is not None:
                del self._unseen[name]
                layers[0].is_bypassed = True
                warnings.warn(
                    f"{name}: another module computes with its raw weight, so training does not "
                    "see it compressed; call the layer there, or use its effective_weight().",
                    stacklevel=2,
                )


def _unmasked_zeros(layer: SparseLayer) -> float:
    if layer.prunings() or not layer.weight.requires_grad or layer.weight.is_meta:
        return 0.0
    kept = count_nonzero(layer.weight)
    return 1 - kept / layer.weight.numel() if kept else 0.0  # all zero is just how it starts
