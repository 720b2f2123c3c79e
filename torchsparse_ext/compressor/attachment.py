"""Connects a compressor to an optimizer: counts its real steps, and gives it scores to train."""

import gc
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer

from ..distributed import count_nonzero

Score = tuple[str, Tensor, Tensor]  # a criterion's parameter with its name, and the scored weight

_ONCE_ATTACHED: WeakSet[Optimizer] = WeakSet()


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


def add_parameters(optimizer: Optimizer, scores: Iterable[Score]) -> None:
    """Add each missing score to the group of its weight.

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


def _held_by(optimizers: Iterable[Optimizer]) -> set[int]:
    groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
    return {id(parameter) for group in groups for parameter in group["params"]}


def _held_by_others(optimizer: Optimizer) -> set[int]:
    """Return the ids of the parameters of optimizers that train beside this one.

    torch keeps no list of optimizers. One that was attached earlier has been replaced by this one.
    """
    found = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
    wrappers = [each for each in found if "optimizer" in vars(each)]
    return _held_by({*found} - {optimizer, *_ONCE_ATTACHED, *wrappers})


def add_scores(optimizer: Optimizer, scores: Iterable[Score]) -> list[Tensor]:
    """Give the optimizer the scores that no optimizer has, and return those."""
    own = _held_by([optimizer])
    if missing := [score for score in scores if id(score[1]) not in own]:
        elsewhere = _held_by_others(optimizer)
        missing = [score for score in missing if id(score[1]) not in elsewhere]
    add_parameters(optimizer, missing)
    return [parameter for _, parameter, _ in missing]


class Attachment:
    """The handle that `Compressor.attach` returns."""

    _added: Sequence[Tensor] = ()  # the scores that it gave the optimizer, until the first step

    def __init__(
        self, optimizer: Optimizer, on_step: Callable[[], None], scores: list[Score]
    ) -> None:
        self.optimizer, self._on_step, self._stepping = optimizer, on_step, False
        self.scores, self._added = scores, add_scores(optimizer, scores)
        _ONCE_ATTACHED.add(optimizer)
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

    def take_scores_back(self) -> None:
        remove_parameters(self.optimizer, [parameter for _, parameter, _ in self.scores])

    def _before(self, *_: Any) -> None:
        if self._added:  # another optimizer may have been made since
            elsewhere, added, self._added = _held_by_others(self.optimizer), self._added, []
            remove_parameters(self.optimizer, [score for score in added if id(score) in elsewhere])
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
    rates = (group.get("lr", 1) for group in groups)
    # A loader's zero is never on a GPU, and reading a rate that is would wait for it.
    if any(not getattr(rate, "is_cpu", True) or rate != 0 for rate in rates):
        return False
    gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
    return bool(gradients) and not any(g.is_sparse or count_nonzero(g) for g in gradients)
