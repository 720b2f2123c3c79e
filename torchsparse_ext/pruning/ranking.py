"""A layer's mask, and how masks are brought to a sparsity."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops._topk_mask import topk_mask_preferring
from ..transform import Transform
from .criteria import Criterion
from .patterns import Pattern

SCOPES = ("layer", "row", "global")


class Pruning(Transform):
    """The mask of a weight seen as [outputs, inputs], and the settings that update it."""

    mask: Tensor

    def __init__(self, like: Tensor, criterion: Criterion, pattern: Pattern, scope: str) -> None:
        super().__init__()
        pattern.check_shape(*like.shape)
        self.criterion, self.pattern, self.scope = criterion, pattern, scope
        self.sparsity = 0.0  # as last asked for or loaded: what a fresh mask is ranked to
        self.pool = 0  # under global scope, equal among the layers that are ranked together
        with torch.inference_mode(False):
            self.register_buffer("mask", like.new_ones(like.shape, dtype=torch.bool))

    def settings(self) -> dict[str, Any]:
        return {"criterion": self.criterion.name, "pattern": str(self.pattern), "scope": self.scope}

    def count_pruned(self) -> int:
        return self.mask.numel() - int(self.mask.count_nonzero())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        loaded = state_dict.get(f"{prefix}mask")
        if loaded is not None and loaded is not self.mask and not self.mask.is_meta:
            self.sparsity = self.count_pruned() / self.mask.numel()


@torch.no_grad()
def update_masks(layers: Sequence[tuple[Pruning, Tensor]], sparsity: float) -> None:
    """Brings the masks of one rule's (pruning, weight) pairs to `sparsity`, in place.

    Kept units rank above pruned ones, so nothing comes back unless `sparsity` falls.
    """
    scope = layers[0][0].scope
    for pool in [layers] if scope == "global" else ([layer] for layer in layers):
        units = [p.pattern.units(p.criterion.scores(weight), p.mask) for p, weight in pool]
        scores, kept = (_joined(parts) for parts in zip(*units, strict=True))
        count = scores.shape[1] if scope == "row" else scores.numel()
        dim = 1 if scope == "row" else None
        chosen = topk_mask_preferring(scores, count - round(sparsity * count), dim, kept)
        shares = chosen.flatten().split([part.numel() for part, _ in units])
        for (pruning, _), (part, _), share in zip(pool, units, shares, strict=True):
            pruning.mask.copy_(pruning.pattern.expand(share.view(part.shape)))
            pruning.sparsity = sparsity


def count_to_prune(prunings: Sequence[Pruning], sparsity: float) -> int:
    """How many weights `update_masks` leaves pruned."""
    scope, (height, width) = prunings[0].scope, prunings[0].pattern.unit_shape
    grids = [(p.mask.shape[0] // height, p.mask.shape[1] // width) for p in prunings]
    if scope == "row":
        units = sum(rows * round(sparsity * cols) for rows, cols in grids)
    elif scope == "layer":
        units = sum(round(sparsity * (rows * cols)) for rows, cols in grids)
    else:
        units = round(sparsity * sum(rows * cols for rows, cols in grids))
    return units * height * width


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.flatten().to(parts[0].device) for part in parts])
