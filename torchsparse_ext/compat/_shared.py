"""What the translations share: others' checks, state dict keys and habits."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..distributed import Sharding, is_sharded
from ..distributed.ddp import wrappers_around
from ..nn import SparseLayer
from ..nn.kind import matrix_of
from ..nn.sparse import check_finite
from ..ops import topk_mask
from ..pruning import Pruning, choose_masks
from ..transform import Serialized, Transform
from ..utils.errors import warn


class ConfigError(AssertionError, ValueError):
    """A failed check. Code written for the originals expects one kind, and ours the other."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ConfigError(message)


def warn_of_unknown_keys(where: str, given: Iterable[Any], known: Iterable[str]) -> None:
    known = list(known)
    for key in (key for key in given if key not in known):
        close = difflib.get_close_matches(str(key).lower(), known, 1)
        remedy = f"did you mean '{close[0]}'?" if close else f"the keys are {', '.join(known)}."
        warn(f"{where}: the unknown key '{key}' is ignored; {remedy}")


@contextmanager
def adding_scores(model: nn.Module) -> Iterator[None]:
    """Warns where `compress` refuses, since the originals go on."""
    before = set(model.parameters())
    yield
    name = next((n for n, p in model.named_parameters() if p not in before), None)
    is_replicated = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    if name is not None and (is_replicated or wrappers_around(model)):
        warn(
            f"{name} is new, so DistributedDataParallel will not average its gradient, and the "
            "ranks will drift apart; prepare the model before wrapping it, or wrap it anew."
        )


def checked_matrix(layer: nn.Module) -> Tensor:
    """Return the weight as [outputs, inputs], or raise unless it is whole, loaded and finite."""
    if layer.weight.is_meta:
        raise ValueError("its weight is on the meta device; load the weights first")
    if is_sharded(layer.weight):
        raise ValueError("its weight is sharded; use DDP, or compress() with the same rules")
    check_finite(matrix := matrix_of(layer))
    return matrix


def highest(scores: Tensor, count: int) -> Tensor:
    """1 for the `count` highest scores and 0 for the rest, in their dtype."""
    ranked = scores if scores.is_floating_point() else scores.double()
    return topk_mask(ranked, count).to(scores.dtype)


class CompatTransform(Transform):
    """A transform that `load` cannot build: the function `made_by` must be called on the model."""

    made_by: str | None = None

    def refresh_(self) -> None:
        """Catch up with state that the original library changes outside any step."""

    def serialize(self, names: Mapping[nn.Module, str]) -> Serialized:
        return {"made_by": self.made_by}, self.state_dict()

    def match_sharding_(self, sharding: Sharding, from_first_rank: bool) -> None:
        if self.made_by is not None and sharding.mesh is not None:
            raise ValueError(
                f"A layer made by {self.made_by} cannot be sharded by FSDP or as a DTensor; use "
                "DDP, or compress() with the same rules."
            )
        super().match_sharding_(sharding, from_first_rank)


class Unsaved(CompatTransform):
    """Adds no keys of ours to a state dict, which so stays what the original library wrote."""

    get_extra_state = nn.Module.get_extra_state
    set_extra_state = nn.Module.set_extra_state

    def unsave_(self, *names: str) -> None:
        self._non_persistent_buffers_set.update(names)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"


class Refreshing(SparseLayer):
    """Ranks anew at every use of its weight, as the originals do, and not only between steps."""

    def refresh_(self) -> None:
        for pruning in self.prunings():
            if isinstance(pruning, CompatTransform):
                pruning.refresh_()

    def prepare_to_finish_(self, action: str) -> None:
        self.refresh_()

    def forward(self, input: Tensor) -> Tensor:
        self.refresh_()
        return super().forward(input)

    def effective_weight(self) -> Tensor:
        self.refresh_()
        return super().effective_weight()


def rank_(pruning: Pruning, matrix: Tensor, pruned: int) -> None:
    """Prunes exactly that many entries of the mask, which is written only if it changes.

    The originals rank in every forward pass, where a write would spoil an earlier pass's backward.
    """
    pruning.sparsity = pruned / pruning.mask.numel()
    for _, mask in choose_masks([(pruning, matrix)], pruning.sparsity):
        if not torch.equal(mask, pruning.mask):
            pruning.mask.copy_(mask)
