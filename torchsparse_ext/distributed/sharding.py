"""Which shard of a tensor each rank holds, and how to change from one sharding to another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, takewhile
from operator import eq
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.scalars import note_present_value
from .collectives import Group, broadcast_, join, sum_

# For each dimension of one tensor, the matching dimension of another, or None. A bias has the axes
# (0,) in a weight of [outputs, inputs].
Axes = tuple[int | None, ...]


def is_sharded(tensor: Any) -> bool:
    """Return whether `tensor` is a DTensor, even one that all ranks hold whole."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """Return this rank's shard, or all of a plain tensor: detached, but sharing its memory."""
    return (tensor.to_local() if is_sharded(tensor) else tensor).detach()


def whole(tensor: Tensor) -> Tensor:
    """Gather a DTensor on all ranks. Unlike `full_tensor`, this sends a mask as bits."""
    return Sharding(tensor.shape).local_part(tensor) if is_sharded(tensor) else tensor


def assign_(target: Tensor, source: Tensor) -> None:
    """Copy `source` into `target`, outside autograd, however each is sharded."""
    local(target).copy_(Sharding.of(target).local_part(source))


def count_nonzero(tensor: Tensor) -> int:
    """Count the nonzero entries in all shards of a tensor."""
    return Sharding.of(tensor).total(local(tensor).count_nonzero())


def are_finite(tensors: Iterable[Tensor]) -> bool:
    """Return whether no shard holds NaN or infinity, by one all-reduce for each set of ranks."""
    faults: dict[tuple[Group, ...], tuple[Sharding, list[Tensor]]] = {}
    for tensor in (tensor for tensor in tensors if not tensor.is_meta):
        sharding, values = Sharding.of(tensor), local(tensor)
        # The extremes are NaN or infinite exactly when something is, and take one fast pass.
        extremes = torch.stack(values.aminmax()) if values.numel() else values
        faults.setdefault(sharding.groups, (sharding, []))[1].append((~extremes.isfinite()).sum())
    return not any(
        sharding.total(torch.stack([count.to(counts[0].device) for count in counts]).sum())
        for sharding, counts in faults.values()
    )


class Split(NamedTuple):
    """A split of `dim` among the ranks of `group`, as by `torch.chunk`: the last may get none."""

    group: Group
    dim: int

    def runs(self, span: range) -> list[range]:
        """Return the indices that each rank gets of those in `span`."""
        step = -(-len(span) // self.group.size())
        return [span[rank * step : (rank + 1) * step] for rank in range(self.group.size())]


@dataclass(frozen=True)
class Sharding:
    """A DTensor's shape, mesh and placements. The sharding of a plain tensor has no mesh."""

    shape: torch.Size
    mesh: Any = None
    placements: tuple[Any, ...] = ()

    @staticmethod
    def of(tensor: Any) -> "Sharding":
        if not is_sharded(tensor):
            return Sharding(tensor.shape)
        return Sharding(tensor.shape, tensor.device_mesh, tuple(tensor.placements))

    @cached_property
    def splits(self) -> tuple[Split, ...]:
        """The splits in the order they apply: FSDP's strided shards split tensor parallel's."""
        cutting = [(i, p) for i, p in enumerate(self.placements) if hasattr(p, "dim")]
        cutting.sort(key=lambda item: hasattr(item[1], "split_factor"))
        return tuple(Split(self.mesh.get_group(i), p.dim) for i, p in cutting)

    @property
    def groups(self) -> tuple[Group, ...]:
        """The process groups whose ranks hold different shards."""
        return tuple(split.group for split in self.splits)

    @property
    def all_groups(self) -> tuple[Group, ...]:
        """The process group of each mesh dimension, whether it shards or replicates."""
        return tuple(self.mesh.get_group(i) for i in range(len(self.placements)))

    @cached_property
    def box(self) -> tuple[slice, ...]:
        """The slices that select this rank's shard from the whole tensor."""
        return tuple(slice(span.start, span.stop) for span in self._spans(len(self.splits)))

    def fits(self, period: Sequence[int]) -> bool:
        """Return whether no shard is empty, and no shard's edge cuts a tile of size `period`."""
        for dim, (size, length) in enumerate(zip(self.shape, period, strict=False)):
            runs = [range(size)]
            for split in (split for split in self.splits if split.dim == dim):
                runs = [run for span in runs for run in split.runs(span)]
            if not all(runs) or any(after.start % length for _, after in pairwise(runs)):
                return False
        return True

    def along(self, axes: Axes, shape: Sequence[int]) -> "Sharding":
        """Return the matching sharding for a tensor of `shape` that has `axes` in this one."""
        if self.mesh is None:
            return Sharding(torch.Size(shape))
        from torch.distributed.tensor import Replicate

        def moved(placement: Any) -> Any:
            if getattr(placement, "dim", -1) not in axes:
                return Replicate()
            options = {n: getattr(placement, n) for n in ["split_factor"] if hasattr(placement, n)}
            return type(placement)(axes.index(placement.dim), **options)

        return replace(self, shape=torch.Size(shape), placements=tuple(map(moved, self.placements)))

    def replicated(self) -> "Sharding":
        """Return the sharding on the same mesh in which every rank holds the whole tensor."""
        return self.along((), self.shape)

    def local_part(self, tensor: Any) -> Tensor:
        """Return this rank's shard of `tensor` under this sharding, detached.

        `tensor` may be plain or sharded in any way. The result is a view if nothing must be sent.
        """
        if is_sharded(tensor) and any(p.is_partial() for p in tensor.placements):  # a gradient
            tensor = tensor.redistribute(self.mesh, self.placements)
        source, part = Sharding.of(tensor), local(tensor)
        if source.mesh is not None and not part.is_meta:
            part = part.to(source.mesh.device_type)  # FSDP may have offloaded it
        # Keep the leading splits that both have, undo the source's others, then make our own.
        shared = sum(takewhile(bool, map(eq, self.splits, source.splits)))
        for count in reversed(range(shared, len(source.splits))):
            split = source.splits[count]
            lengths = [len(run) for run in split.runs(source._spans(count)[split.dim])]
            part = join(part, split.dim, lengths, split.group)
        for split in self.splits[shared:]:
            run = split.runs(range(part.shape[split.dim]))[split.group.rank()]
            part = part.narrow(split.dim, run.start, len(run))
        return part

    def operand(self, tensor: Any, axes: Axes) -> Tensor:
        """Return the slice of `tensor` that lines up with this rank's shard, with its gradient.

        `axes` says which of our dimensions each of its own runs along.
        """
        sharding = self.along(axes, tensor.shape)
        if not (is_sharded(tensor) and _needs_gradient(tensor)):
            return sharding.local_part(tensor)
        from torch.distributed.tensor import Partial

        # A replicated tensor that each rank uses with its own shard gets the sum of the gradients.
        gradients = [
            Partial() if theirs.is_replicate() and not own.is_replicate() else theirs
            for own, theirs in zip(self.placements, sharding.placements, strict=True)
        ]
        moved = tensor.redistribute(self.mesh, sharding.placements)
        return moved.to_local(grad_placements=gradients)

    def wrap(self, local_part: Tensor) -> Tensor:
        """Return the tensor whose shard on this rank is `local_part`. Gradients flow through."""
        if self.mesh is None:
            return local_part
        from torch.distributed.tensor import DTensor

        strides = tuple(self.shape[dim + 1 :].numel() for dim in range(len(self.shape)))
        return DTensor.from_local(
            local_part.contiguous(), self.mesh, self.placements, shape=self.shape, stride=strides
        )

    def adopt(self, tensor: Any) -> Tensor:
        """Return `tensor` redistributed to this sharding. Gradients flow through."""
        if Sharding.of(tensor) == self:
            return tensor
        if _needs_gradient(tensor):
            return tensor.redistribute(self.mesh, self.placements)
        return self.wrap(self.local_part(tensor).clone())  # a view would keep the whole alive

    def broadcast_(self, tensor: Tensor) -> None:
        """Overwrite a plain tensor with that of the mesh's first rank."""
        sent = tensor.detach().to(self.mesh.device_type)  # NCCL takes no CPU tensor
        broadcast_(sent, self.all_groups)
        tensor.detach().copy_(sent)
        note_present_value(tensor)

    def total(self, count: Tensor) -> int:
        """Sum a count over all shards."""
        if not self.splits:
            return int(count)
        return int(sum_(count.to(self.mesh.device_type, torch.int64), self.groups))

    def _spans(self, cuts: int) -> list[range]:
        """Return this rank's indices along each dimension, after the first `cuts` splits."""
        spans = [range(size) for size in self.shape]
        for split in self.splits[:cuts]:
            spans[split.dim] = split.runs(spans[split.dim])[split.group.rank()]
        return spans


def _needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()
