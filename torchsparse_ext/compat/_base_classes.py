"""Base classes for the transforms and layers that stand in for DeepSpeed's and ModelScope's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed import Sharding
from ..distributed.data_parallel import is_replica
from ..nn import SparseLayer
from ..ops import topk_mask
from ..pruning import Pruning, choose_masks
from ..transform import Serialized, Transform


class CompatTransform(Transform):
    """A transform that `load` cannot build: the function `made_by` must be called on the model."""

    made_by: str | None = None

    def refresh_mask_(self) -> None:
        """Recompute the mask, if the original library does so on every use of the weight."""

    def serialize(self, names: Mapping[nn.Module, str]) -> Serialized:
        return {"made_by": self.made_by}, self.state_dict()

    def match_sharding_(self, sharding: Sharding, from_first_rank: bool) -> None:
        if self.made_by is not None and sharding.mesh is not None:
            raise ValueError(
                f"A layer made by {self.made_by} cannot be sharded by FSDP or as a DTensor; use "
                "DDP, or compress() with the same rules."
            )
        super().match_sharding_(sharding, from_first_rank)


class KeylessTransform(CompatTransform):
    """Adds no keys to a state dict, which so has only DeepSpeed's or ModelScope's own."""

    get_extra_state = nn.Module.get_extra_state
    set_extra_state = nn.Module.set_extra_state

    def omit_from_state_dict_(self, *buffers: str) -> None:
        self._non_persistent_buffers_set.update(buffers)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"


class RerankingLayer(SparseLayer):
    """Recomputes its masks on every use of its weight, as DeepSpeed and ModelScope do."""

    def __setattr__(self, name: str, value: Any) -> None:
        """In a replica, have the transforms read the replica's scores, not the original's."""
        super().__setattr__(name, value)
        if is_replica(self) and isinstance(value, CompatTransform) and "layer" in vars(value):
            vars(value)["layer"] = self

    def refresh_masks_(self) -> None:
        for pruning in self.prunings():
            if isinstance(pruning, CompatTransform):
                pruning.refresh_mask_()

    def prepare_to_finish_(self, action: str) -> None:
        self.refresh_masks_()

    def forward(self, input: Tensor) -> Tensor:
        self.refresh_masks_()
        return super().forward(input)

    def effective_weight(self) -> Tensor:
        self.refresh_masks_()
        return super().effective_weight()


def prune_exactly_(pruning: Pruning, matrix: Tensor, count: int) -> None:
    """Prune exactly `count` entries of the mask, and write the mask only if it changes.

    This runs in every forward pass, where a write would break the backward of an earlier pass.
    """
    pruning.sparsity = count / pruning.mask.numel()
    for _, mask in choose_masks([(pruning, matrix)], pruning.sparsity):
        if not mask.is_cpu:  # comparing would wait for the GPU, so earlier passes keep the old one
            with torch.inference_mode(False):  # it may outlast an evaluation
                kept = mask.clone() if mask.is_inference() else mask
                pruning._buffers["mask"] = kept.view(pruning.mask.shape)
        elif not torch.equal(mask, pruning.mask):
            pruning.mask.copy_(mask)


def binary_topk(scores: Tensor, count: int) -> Tensor:
    """Return 1 for the `count` highest scores and 0 for the rest, in the dtype of `scores`."""
    ranked = scores if scores.is_floating_point() else scores.cpu().double()  # MPS has no float64
    return topk_mask(ranked, count).to(scores)
