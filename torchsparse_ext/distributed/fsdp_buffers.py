"""Gathers and frees a buffer, such as a mask, whenever FSDP gathers and frees its weight."""

import torch
from torch import Tensor

from .sharding import Sharding, local


class GatheredBuffer:
    """One buffer's shard and its gathered copy, which is freed by emptying its storage.

    FSDP frees a weight in the same way. Autograd and compiled graphs can therefore keep the copy,
    and find it filled again in the backward pass.
    """

    _shard: Tensor | None = None  # only while the gathered copy stands in for it
    _copy: Tensor | None = None
    _versions = (0, 0)  # of the shard and the copy, when they were last equal

    @torch.inference_mode(False)
    @torch.no_grad()
    def follow(self, buffer: Tensor, sharding: Sharding) -> Tensor:
        """Return `buffer` with the given sharding, to take its place on the module."""
        if (present := Sharding.of(buffer)) == sharding:
            return buffer
        if len(sharding.splits) < len(present.splits):
            return self._gather(buffer, sharding)
        shard, self._shard = self._shard, None
        if shard is None or Sharding.of(shard) != sharding:
            shard = sharding.adopt(buffer)
        elif _version(buffer) != self._versions[1]:  # the copy has been written to
            local(shard).copy_(sharding.local_part(buffer))
        if buffer is self._copy:
            local(buffer).untyped_storage().resize_(0)
        return shard

    def _gather(self, shard: Tensor, sharding: Sharding) -> Tensor:
        values, copy = sharding.local_part(shard), self._copy
        if copy is None or Sharding.of(copy) != sharding or copy.device != values.device:
            copy = sharding.wrap(values)
        else:
            local(copy).untyped_storage().resize_(values.nbytes)
            local(copy).data.copy_(values)  # autograd does not see a write through `data`
            if _version(shard) != self._versions[0]:  # but kernels that cache a mask must see it
                torch.autograd.graph.increment_version(local(copy))
        self._shard, self._copy = shard, copy
        self._versions = _version(shard), _version(copy)
        return copy


def _version(tensor: Tensor) -> int:
    """Return a count of in-place writes, whether to a DTensor or to its local tensor."""
    return tensor._version + local(tensor)._version
