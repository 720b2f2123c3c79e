"""The module that holds a weight's mask, and the ranking that brings masks to a sparsity."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..distributed import Axes, Sharding, assign_, count_nonzero, is_sharded, local
from ..distributed.topk import ScoreShard, share_out
from ..ops._masked_matmul import measure_mask
from ..ops._topk_mask import topk_mask, topk_mask_preferring
from ..transform import Serialized, Transform
from .criteria import CRITERIA, Criterion
from .patterns import Pattern, UnitScores, check_saveable

SCOPES = ("layer", "row", "global")


class Pruning(Transform):
    """Holds the mask of an [outputs, inputs] weight, and its criterion's tensors."""

    mask: Tensor
    target: float | None = None  # the sparsity at which its rule ends, if it has one

    if TYPE_CHECKING:  # the tensors from `Criterion.new_state` are attributes

        def __getattr__(self, name: str) -> Tensor: ...

    def __init__(self, like: Tensor, criterion: Criterion, pattern: Pattern, scope: str) -> None:
        super().__init__()
        pattern.check_shape(*like.shape)
        self.criterion, self.pattern, self.scope = criterion, pattern, scope
        self.weight_shape = like.shape
        self.sparsity = 0.0  # the last one applied or loaded; `restart_` prunes a new weight to it
        self.pool = 0  # under global scope, layers with the same number are ranked together
        with torch.inference_mode(False):
            self.register_buffer("mask", like.new_ones(self._mask_shape(), dtype=torch.bool))
            state = criterion.new_state(like.detach(), self.mask)
        measure_mask(self.mask)
        self.state_names = tuple(state)
        for name, tensor in state.items():
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor)

    def settings(self) -> dict[str, Any]:
        criterion = self.criterion.to_json()
        return {"criterion": criterion, "pattern": str(self.pattern), "scope": self.scope}

    def serialize(self, names: Mapping[nn.Module, str]) -> Serialized:
        CRITERIA.check_saveable(self.criterion)
        check_saveable(self.pattern)
        return self.settings() | {"pool": self.pool}, self.state_dict()

    def spread(self, like_mask: Tensor) -> Tensor:
        """Broadcast from the mask's shape to the weight's. They differ for rows and heads."""
        return like_mask

    def gather(self, like_weight: Tensor) -> Tensor:
        """Average a tensor of the weight's shape down to the mask's shape."""
        return like_weight

    def count_pruned(self) -> int:
        """Return the number of false entries in the mask."""
        return self.mask.numel() - count_nonzero(self.mask)

    def axes(self) -> dict[str, Axes]:
        return _axes(self.criterion, is_structured=self.mask.dim() == 1)

    def ranked_part(self, weight: Tensor) -> tuple[ScoreShard, Sharding]:
        """Return this rank's unit scores for a sharded weight, and the sharding of their mask.

        The whole weight is gathered if a shard's edge splits a unit, or a row under scope "row".
        """
        sharding, (height, width) = Sharding.of(weight), self.pattern.unit_shape
        rows, cols = self.pattern.period
        if not sharding.fits((rows, weight.shape[1] if self.scope == "row" else cols)):
            sharding = sharding.replicated()
        scores, kept = self.local_part(sharding).ranked_units(sharding.local_part(weight))
        down, across = sharding.box
        shape = len(weight) // height, weight.shape[1] // width
        corner = down.start // height, across.start // width
        return ScoreShard(scores, kept, shape, corner, sharding.groups), sharding

    def ranked_units(self, weight: Tensor) -> UnitScores:
        criterion = self.criterion
        kept = None if criterion.regrows else self.mask
        return self.pattern.units(criterion.scores(self, weight), kept, criterion.signed)

    def ranked_afresh(self, weight: Tensor, sparsity: float) -> Tensor:
        """Return the mask that the criterion would choose for this layer, were there none yet."""
        criterion, scope = self.criterion, self.scope
        scores, _ = self.pattern.units(criterion.scores(self, weight), None, criterion.signed)
        k = _count_kept(scores.shape[1] if scope == "row" else scores.numel(), sparsity)
        return self.pattern.expand(_highest(scores, None, k, scope, criterion.signed))

    def continue_from_(self, previous: "Pruning") -> None:
        """Continue from the mask and the criterion's tensors of an earlier rule on this weight."""
        same_mask = previous.mask.shape == self.mask.shape
        if not same_mask or (previous.state_names and previous.criterion != self.criterion):
            raise ValueError(
                f"it is already pruned with {previous.extra_repr()}, whose mask or learned scores "
                "would be lost; keep those settings, or finalize() first"
            )
        assign_(self.mask, previous.mask)
        measure_mask(self.mask)
        self.sparsity = previous.sparsity
        for name in previous.state_names:
            setattr(self, name, getattr(previous, name))

    @torch.no_grad()
    def restart_(self, matrix: Tensor) -> None:
        self.reset_()
        update_masks([(self, matrix)], self.sparsity)

    @torch.no_grad()
    def reset_(self) -> None:
        local(self.mask).fill_(True)
        true = local(self.mask).new_ones(())
        dtype = next((parameter.dtype for parameter in self.parameters()), torch.float32)
        like, mask = true.to(dtype).expand(self.weight_shape), true.expand(self.mask.shape)
        for name, fresh in self.criterion.new_state(like, mask).items():
            state = getattr(self, name)
            if is_sharded(state) and fresh.shape != self.weight_shape:  # factors may be random
                Sharding.of(state).broadcast_(fresh)
            assign_(state, fresh)

    def _mask_shape(self) -> Sequence[int]:
        return self.weight_shape

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        loaded = state_dict.get(f"{prefix}mask")
        if loaded is not None and loaded is not self.mask and not self.mask.is_meta:
            self.sparsity = self.count_pruned() / self.mask.numel()
            measure_mask(self.mask)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Transform:
        super()._apply(fn, recurse)
        measure_mask(self.mask)
        return self


@functools.cache
def _axes(criterion: Criterion, is_structured: bool) -> dict[str, Axes]:
    """Return the weight axis that each dimension of the mask and the criterion's tensors follows.

    They are told by their sizes, for a meta weight whose two sides are large primes.
    """
    sides = {100_003: 0, 100_019: 1}
    weight = torch.empty(*sides, device="meta")
    mask = weight.new_empty([1] if is_structured else weight.shape, dtype=torch.bool)
    state = {"mask": mask, **criterion.new_state(weight, mask)}
    return {name: tuple(map(sides.get, tensor.shape)) for name, tensor in state.items()}


@torch.no_grad()
def choose_masks(
    layers: Sequence[tuple[Pruning, Tensor]], sparsity: float
) -> Iterator[tuple[Pruning, Tensor]]:
    """Yield the new mask at `sparsity` for each of one rule's (pruning, weight) pairs.

    Unless the criterion regrows, kept units rank above pruned ones, so nothing comes back unless
    `sparsity` falls.
    """
    scope, signed = layers[0][0].scope, layers[0][0].criterion.signed
    if any(is_sharded(weight) for _, weight in layers):
        yield from _choose_sharded_masks(layers, sparsity)
        return
    for pool in [layers] if scope == "global" else ([layer] for layer in layers):
        parts, kept = zip(*(pruning.ranked_units(weight) for pruning, weight in pool), strict=True)
        scores = _concatenate(parts)
        k = _count_kept(scores.shape[1] if scope == "row" else scores.numel(), sparsity)
        chosen = _highest(scores, None if kept[0] is None else _concatenate(kept), k, scope, signed)
        masks = chosen.flatten().split([part.numel() for part in parts])
        for (pruning, _), part, mask in zip(pool, parts, masks, strict=True):
            yield pruning, pruning.pattern.expand(mask.view(part.shape))


def _choose_sharded_masks(
    layers: Sequence[tuple[Pruning, Tensor]], sparsity: float
) -> Iterator[tuple[Pruning, Tensor]]:
    """Agree across ranks on how many units each keeps, and then choose this rank's locally."""
    scope, signed = layers[0][0].scope, layers[0][0].criterion.signed
    ranked = (pruning.ranked_part(weight) for pruning, weight in layers)
    if scope == "row":  # each rank has whole rows, so it needs nothing from the others
        choices = ((part, s, _count_kept(part.scores.shape[1], sparsity)) for part, s in ranked)
    else:
        parts, shardings = zip(*ranked, strict=True)
        pools = [parts] if scope == "global" else [(part,) for part in parts]
        totals = [_count_kept(sum(part.size for part in pool), sparsity) for pool in pools]
        ks = share_out(pools, totals, not signed)
        choices = (choice for choice in zip(parts, shardings, ks, strict=True))
    for (pruning, _), (part, sharding, k) in zip(layers, choices, strict=True):
        chosen = _highest(part.scores, part.prefer, k, scope, signed)
        yield pruning, sharding.wrap(pruning.pattern.expand(chosen))


def _count_kept(units: int, sparsity: float) -> int:
    return units - round(sparsity * units)


def _highest(scores: Tensor, kept: Tensor | None, k: int, scope: str, signed: bool) -> Tensor:
    dim = 1 if scope == "row" else None
    if kept is None:
        return topk_mask(scores, k, dim=dim, absolute=not signed)
    return topk_mask_preferring(scores, k, dim, kept)


def update_masks(layers: Sequence[tuple[Pruning, Tensor]], sparsity: float) -> None:
    """Bring the masks of one rule's (pruning, weight) pairs to `sparsity`, in place."""
    for pruning, mask in choose_masks(layers, sparsity):
        assign_(pruning.mask, mask)
        measure_mask(pruning.mask)
        pruning.sparsity = sparsity


def count_to_prune(prunings: Sequence[Pruning], sparsity: float) -> int:
    """Return how many entries of these masks `update_masks` would leave pruned."""
    scope, (height, width) = prunings[0].scope, prunings[0].pattern.unit_shape
    shapes = [torch.atleast_2d(pruning.mask).shape for pruning in prunings]
    unit_counts = [(rows // height, cols // width) for rows, cols in shapes]
    if scope == "row":
        units = sum(rows * round(sparsity * cols) for rows, cols in unit_counts)
    elif scope == "layer":
        units = sum(round(sparsity * (rows * cols)) for rows, cols in unit_counts)
    else:
        units = round(sparsity * sum(rows * cols for rows, cols in unit_counts))
    return units * height * width


def _concatenate(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.flatten().to(parts[0].device) for part in parts])
