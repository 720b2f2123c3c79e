"""A layer's mask, and how masks are brought to a sparsity."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..ops._topk_mask import topk_mask, topk_mask_preferring
from ..transform import Transform
from .criteria import Criterion
from .patterns import Pattern, Ranked

SCOPES = ("layer", "row", "global")


class Pruning(Transform):
    """The mask of a weight seen as [outputs, inputs], and all that its criterion has learned."""

    mask: Tensor

    if TYPE_CHECKING:  # the criterion's tensors, under the names that it chose

        def __getattr__(self, name: str) -> Tensor: ...

    def __init__(self, like: Tensor, criterion: Criterion, pattern: Pattern, scope: str) -> None:
        super().__init__()
        pattern.check_shape(*like.shape)
        self.criterion, self.pattern, self.scope = criterion, pattern, scope
        self.weight_shape = like.shape
        self.sparsity = 0.0  # as last asked for or loaded: what a fresh mask is ranked to
        self.pool = 0  # under global scope, equal among the layers that are ranked together
        with torch.inference_mode(False):
            self.register_buffer("mask", like.new_ones(self._mask_shape(), dtype=torch.bool))
            state = criterion.new_state(like.detach(), self.mask)
        self.state_names = tuple(state)
        for name, tensor in state.items():
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor)

    def settings(self) -> dict[str, Any]:
        criterion = self.criterion.to_json()
        return {"criterion": criterion, "pattern": str(self.pattern), "scope": self.scope}

    def spread(self, like_mask: Tensor) -> Tensor:
        """From the shape of the mask to that of the weight; they differ for whole rows or heads."""
        return like_mask

    def gather(self, like_weight: Tensor) -> Tensor:
        """The other way, by the mean."""
        return like_weight

    def count_pruned(self) -> int:
        """In entries of the mask."""
        return self.mask.numel() - int(self.mask.count_nonzero())

    def ranked_units(self, weight: Tensor) -> Ranked:
        criterion = self.criterion
        kept = None if criterion.regrows else self.mask
        return self.pattern.units(criterion.scores(self, weight), kept, criterion.signed)

    def take_over_(self, previous: "Pruning") -> None:
        """Goes on from the mask of an earlier rule, and from all that its criterion has learned."""
        same_mask = previous.mask.shape == self.mask.shape
        if not same_mask or (previous.state_names and previous.criterion != self.criterion):
            raise ValueError(
                f"it is already pruned with {previous.extra_repr()}, and what that has learned "
                "would be lost; keep those settings, or finalize() first"
            )
        self.mask.copy_(previous.mask)
        self.sparsity = previous.sparsity
        for name in previous.state_names:
            setattr(self, name, getattr(previous, name))

    @torch.no_grad()
    def restart_(self, matrix: Tensor) -> None:
        if self.mask.is_meta:
            self.to_empty(device=matrix.device)
        self.mask.fill_(True)
        for name, fresh in self.criterion.new_state(matrix.detach(), self.mask).items():
            getattr(self, name).copy_(fresh)
        update_masks([(self, matrix)], self.sparsity)

    def _mask_shape(self) -> Sequence[int]:
        return self.weight_shape

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        loaded = state_dict.get(f"{prefix}mask")
        if loaded is not None and loaded is not self.mask and not self.mask.is_meta:
            self.sparsity = self.count_pruned() / self.mask.numel()


@torch.no_grad()
def choose_masks(
    layers: Sequence[tuple[Pruning, Tensor]], sparsity: float
) -> Iterator[tuple[Pruning, Tensor]]:
    """The masks of one rule's (pruning, weight) pairs at `sparsity`.

    Unless the criterion regrows, kept units rank above pruned ones, so nothing comes back unless
    `sparsity` falls.
    """
    scope, signed = layers[0][0].scope, layers[0][0].criterion.signed
    for pool in [layers] if scope == "global" else ([layer] for layer in layers):
        parts, kept = zip(*(pruning.ranked_units(weight) for pruning, weight in pool), strict=True)
        scores = _joined(parts)
        count = scores.shape[1] if scope == "row" else scores.numel()
        k, dim = count - round(sparsity * count), 1 if scope == "row" else None
        if kept[0] is None:
            chosen = topk_mask(scores, k, dim=dim, absolute=not signed)
        else:
            chosen = topk_mask_preferring(scores, k, dim, _joined(kept))
        shares = chosen.flatten().split([part.numel() for part in parts])
        for (pruning, _), part, share in zip(pool, parts, shares, strict=True):
            yield pruning, pruning.pattern.expand(share.view(part.shape))


def update_masks(layers: Sequence[tuple[Pruning, Tensor]], sparsity: float) -> None:
    """Brings the masks to `sparsity`, in place."""
    for pruning, mask in choose_masks(layers, sparsity):
        pruning.mask.copy_(mask)
        pruning.sparsity = sparsity


def count_to_prune(prunings: Sequence[Pruning], sparsity: float) -> int:
    """How many entries of the masks `update_masks` leaves pruned."""
    scope, (height, width) = prunings[0].scope, prunings[0].pattern.unit_shape
    shapes = [torch.atleast_2d(pruning.mask).shape for pruning in prunings]
    grids = [(rows // height, cols // width) for rows, cols in shapes]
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
