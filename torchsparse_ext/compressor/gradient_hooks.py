"""Captures weights and gradients during training, for criteria such as SNIP-momentum."""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from ..distributed import Sharding
from ..nn import SparseLayer
from ..nn.sharded import matrix_sharding


class GradientHooks:
    """Hands each step's weight and gradient to the criteria that score by them.

    Both are caught in the backward pass: when a step is counted, the weight has already moved, and
    the gradient may have been dropped. Until the optimizer has stepped, the gradient is still to be
    averaged, unscaled or clipped in place. Then it is copied, unless the step has been counted
    already, since `zero_grad(set_to_none=False)` may come first.
    """

    def __init__(self, layers: Iterable[SparseLayer]) -> None:
        self._layers = [
            m for m in layers if any(p.criterion.observes_gradients for p in m.prunings())
        ]
        self._caught: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._applied: dict[int, Tensor] = {}
        self._step_hook: RemovableHandle | None = None  # only from a backward pass to `deliver`
        self._hooks: dict[SparseLayer, RemovableHandle] = {}
        for layer in self._layers:
            self._add_hook(layer)

    def move_to_new_weight(self, layer: SparseLayer) -> None:
        if layer in self._hooks:
            self._hooks[layer].remove()
            self._add_hook(layer)

    @torch.no_grad()
    def deliver(self) -> None:
        """Show the criteria what was captured since the last step."""
        for layer in self._layers:
            weight, grad = self._caught.pop(id(layer.weight), (layer.weight, None))
            grad = grad if layer.weight.grad is None else layer.weight.grad
            if (grad := self._applied.get(id(layer.weight), grad)) is not None:
                own = Sharding.of(weight)
                matrices = [
                    layer.kind.to_matrix(own.local_part(t).to_dense()) for t in (weight, grad)
                ]
                for pruning in layer.prunings():
                    part = (
                        pruning.local_part(matrix_sharding(layer)) if layer.is_sharded else pruning
                    )
                    pruning.criterion.observe(part, *matrices)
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

    def _add_hook(self, layer: SparseLayer) -> None:
        if (weight := layer.weight).requires_grad:
            # The collector cannot see a tensor's hooks, so it never frees a cycle through one.
            catch = partial(self._catch_weakly, weakref.ref(self))
            self._hooks[layer] = weight.register_post_accumulate_grad_hook(catch)
            # `to_empty` swaps a sharded weight's contents, and autograd then forgets its hooks.
            weight._post_accumulate_grad_hooks = weight._post_accumulate_grad_hooks

    @staticmethod
    def _catch_weakly(hooks: "weakref.ref[GradientHooks]", weight: Tensor) -> None:
        if (self := hooks()) is not None:
            self._catch(weight)

    def _catch(self, weight: Tensor) -> None:
        self._caught[id(weight)] = (weight.detach().clone(), weight.grad)
        self._applied.pop(id(weight), None)
        if self._step_hook is None:  # a global hook, which runs after an optimizer's own
            copy = partial(self._copy_applied, weakref.ref(self))
            self._step_hook = register_optimizer_step_post_hook(copy)

    @staticmethod
    def _copy_applied(hooks: "weakref.ref[GradientHooks]", optimizer: Optimizer, *_: Any) -> None:
        if (self := hooks()) is None:
            return
        for weight in (p for group in optimizer.param_groups for p in group["params"]):
            if id(weight) in self._caught and weight.grad is not None:
                self._applied[id(weight)] = weight.grad.detach().clone()
