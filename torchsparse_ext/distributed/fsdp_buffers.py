"""Keeps a buffer in the layout of a weight that FSDP gathers and frees in every pass."""

import torch
from torch import Tensor

from .sharding import Sharding, local


class GatheredBuffer:
    """As FSDP does with a weight, it frees the gathered copy by emptying its storage.

    Autograd and compiled graphs can therefore keep that copy, and find it filled again in backward.
    """

    def __init__(self) -> None:
        self._resting: Tensor | None = None  # the shard, while the copy stands in for it
        self._copy: Tensor | None = None
        self._versions = (0, 0)  # of both, when they were last equal

    @property
    def is_gathered(self) -> bool:
        return self._resting is not None

    @torch.inference_mode(False)
    @torch.no_grad()
    def follow(self, buffer: Tensor, sharding: Sharding) -> Tensor:
        """What is to take the place of `buffer`."""
        if (present := Sharding.of(buffer)) == sharding:
            return buffer
        if len(sharding.splits) < len(present.splits):
            return self._gather(buffer, sharding)
        resting, self._resting = self._resting, None
        if resting is None or Sharding.of(resting) != sharding:
            moved = sharding.adopt(buffer)
        else:
            moved = resting
            if _version(buffer) != self._versions[1]:
                local(resting).copy_(sharding.local_part(buffer))
        if buffer is self._copy:
            local(buffer).untyped_storage().resize_(0)
        return moved

    def _gather(self, shard: Tensor, sharding: Sharding) -> Tensor:
        values, copy = sharding.local_part(shard), self._copy
        if copy is None or Sharding.of(copy) != sharding or copy.device != values.device:
            copy = sharding.wrap(values)
        else:
            local(copy).untyped_storage().resize_(values.nbytes)
            local(copy).data.copy_(values)  # through `data`, which autograd does not count
            if _version(shard) != self._versions[0]:  # but kernels that remember a mask must know
                torch.autograd.graph.increment_version(local(copy))
        self._resting, self._copy = shard, copy
        self._versions = _version(shard), _version(copy)
        return copy


def _version(tensor: Tensor) -> int:
    return tensor._version + local(tensor)._version
