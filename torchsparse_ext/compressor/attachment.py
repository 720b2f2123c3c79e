"""Connects a compressor to an optimizer: counts its real steps, and gives it scores to train."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..distributed import count_nonzero


def unwrap_optimizer(optimizer: Any) -> Optimizer:
    """Return the optimizer inside Accelerate's or Lightning's wrapper. Only its steps are real."""
    while (inner := getattr(optimizer, "optimizer", optimizer)) is not optimizer:
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"attach needs a torch.optim.Optimizer, found {type(optimizer).__name__}; "
            "or call compressor.step() after each update."
        )
    return optimizer


def add_parameters(optimizer: Optimizer, scores: Iterable[tuple[str, Tensor, Tensor]]) -> None:
    """Add each missing parameter of (name, parameter, weight) to the group of its weight.

    A new group would not be known to learning-rate schedulers.
    """
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    for name, parameter, weight in scores:
        if id(parameter) not in groups:
            group = groups[id(parameter)] = groups.get(id(weight), optimizer.param_groups[0])
            group["params"].append(parameter)
            if "param_names" in group:
                group["param_names"].append(name)


def remove_parameters(optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    gone = {id(parameter): parameter for parameter in parameters}
    for group in optimizer.param_groups:
        stays = [id(parameter) not in gone for parameter in group["params"]]
        for key in group.keys() & {"params", "param_names"}:
            group[key][:] = [item for item, kept in zip(group[key], stays, strict=True) if kept]
    for parameter in gone.values():
        optimizer.state.pop(parameter, None)


class Attachment:
    """The handle that `Compressor.attach` returns."""

    def __init__(self, optimizer: Optimizer, on_step: Callable[[], None]) -> None:
        self.optimizer, self._on_step, self._stepping = optimizer, on_step, False
        self._hooks = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]

    @property
    def active(self) -> bool:
        return bool(self._hooks)

    def remove(self) -> None:
        """Stop counting the optimizer's steps."""
        while self._hooks:
            self._hooks.pop().remove()

    def _before(self, *_: Any) -> None:
        self._stepping = True

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        # A subclass that calls super().step() runs the hooks twice for one step.
        stepped, self._stepping = self._stepping, False
        # A gradient scaler always steps a fused optimizer, and tells it this way to do nothing.
        if stepped and not getattr(optimizer, "found_inf", False) and not _is_dry_run(optimizer):
            self._on_step()


def _is_dry_run(optimizer: Optimizer) -> bool:
    """Return whether all rates and gradients are zero, as when a checkpoint loader makes state."""
    groups = optimizer.param_groups
    if any(group.get("lr", 1) != 0 for group in groups):
        return False
    gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
    return bool(gradients) and not any(g.is_sparse or count_nonzero(g) for g in gradients)
