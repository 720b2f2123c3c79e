"""Which part of a tensor each rank holds, and how a tensor gets from one layout to another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .collectives import Group, broadcast_, join, sum_

# For each dimension of one tensor, the dimension of another that it runs along, or None.
Axes = tuple[int | None, ...]


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor, even one that all ranks hold whole."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's part. It shares its memory, and has no gradient."""
    return (tensor._local_tensor if is_sharded(tensor) else tensor).detach()


def whole(tensor: Tensor) -> Tensor:
    return Sharding(tensor.shape).local_part(tensor) if is_sharded(tensor) else tensor


def assign_(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`, however each is sharded."""
    if is_sharded(target) or is_sharded(source):
        local(target).copy_(Sharding.of(target).local_part(source))
    else:
        target.copy_(source)


def count_nonzero(tensor: Tensor) -> int:
    return Sharding.of(tensor).total(local(tensor).count_nonzero())


def are_finite(tensors: Iterable[Tensor]) -> bool:
    """With one exchange for all that are sharded over the same ranks."""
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
    """The ranks of `group` share `dim` out as `torch.chunk` does, so the last may get none."""

    group: Group
    dim: int

    def runs(self, span: range) -> list[range]:
        step = -(-len(span) // self.group.size())
        return [span[rank * step : (rank + 1) * step] for rank in range(self.group.size())]


@dataclass(frozen=True)
class Sharding:
    """A DTensor's shape, mesh and placements. With no mesh, that of a plain tensor."""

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
        """In the order of cutting. FSDP's strided shards are cut from those of tensor parallel."""
        cutting = [(i, p) for i, p in enumerate(self.placements) if hasattr(p, "dim")]
        cutting.sort(key=lambda item: hasattr(item[1], "split_factor"))
        return tuple(Split(self.mesh.get_group(i), p.dim) for i, p in cutting)

    @property
    def groups(self) -> tuple[Group, ...]:
        """Those whose ranks hold different parts."""
        return tuple(split.group for split in self.splits)

    @property
    def all_groups(self) -> tuple[Group, ...]:
        return tuple(self.mesh.get_group(i) for i in range(len(self.placements)))

    @cached_property
    def box(self) -> tuple[slice, ...]:
        """This rank's part of the whole."""
        return tuple(slice(span.start, span.stop) for span in self._spans(len(self.splits)))

    def fits(self, period: Sequence[int]) -> bool:
        """Whether every rank holds something, and no edge cuts a tile of size `period`."""
        for dim, (size, length) in enumerate(zip(self.shape, period, strict=False)):
            runs = [range(size)]
            for split in (split for split in self.splits if split.dim == dim):
                runs = [run for span in runs for run in split.runs(span)]
            if not all(runs) or any(after.start % length for _, after in pairwise(runs)):
                return False
        return True

    def along(self, axes: Axes, shape: Sequence[int]) -> "Sharding":
        """That of a tensor of `shape` whose dimensions run along our `axes`."""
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
        return self.along((), self.shape)

    def local_part(self, tensor: Any) -> Tensor:
        """This rank's part of `tensor`, whose own layout may be any: a view, where it holds it."""
        if is_sharded(tensor) and any(p.is_partial() for p in tensor.placements):  # a gradient
            tensor = tensor.redistribute(self.mesh, self.placements)
        source, part, shared = Sharding.of(tensor), local(tensor), 0
        if source.mesh is not None and not part.is_meta:
            part = part.to(source.mesh.device_type)  # FSDP may have offloaded it
        for own, theirs in zip(self.splits, source.splits, strict=False):
            if own != theirs:
                break
            shared += 1
        for count in reversed(range(shared, len(source.splits))):
            split = source.splits[count]
            lengths = [len(run) for run in split.runs(source._spans(count)[split.dim])]
            part = join(part, split.dim, lengths, split.group)
        for group, dim in self.splits[shared:]:
            run = Split(group, dim).runs(range(part.shape[dim]))[group.rank()]
            part = part.narrow(dim, run.start, len(run))
        return part

    def operand(self, tensor: Any, axes: Axes) -> Tensor:
        """The part of `tensor` that goes with this rank's piece, with its gradient."""
        sharding = self.along(axes, tensor.shape)
        if not (is_sharded(tensor) and _needs_gradient(tensor)):
            return sharding.local_part(tensor)
        from torch.distributed.tensor import Partial

        # What all ranks hold, and each uses for its own piece, gets the sum of their gradients.
        gradients = [
            Partial() if theirs.is_replicate() and not own.is_replicate() else theirs
            for own, theirs in zip(self.placements, sharding.placements, strict=True)
        ]
        moved = tensor.redistribute(self.mesh, sharding.placements)
        return moved.to_local(grad_placements=gradients)

    def wrap(self, local_part: Tensor) -> Tensor:
        """The tensor of which this rank holds `local_part`, with its gradient."""
        if self.mesh is None:
            return local_part
        from torch.distributed.tensor import DTensor

        strides = tuple(self.shape[dim + 1 :].numel() for dim in range(len(self.shape)))
        return DTensor.from_local(
            local_part.contiguous(), self.mesh, self.placements, shape=self.shape, stride=strides
        )

    def adopt(self, tensor: Any) -> Tensor:
        """`tensor` in this layout, with its gradient."""
        if Sharding.of(tensor) == self:
            return tensor
        if _needs_gradient(tensor):
            return tensor.redistribute(self.mesh, self.placements)
        return self.wrap(self.local_part(tensor).clone())  # a view would keep the whole alive

    def broadcast_(self, tensor: Tensor) -> None:
        """From the mesh's first rank. NCCL takes no CPU tensor, and a model may still be there."""
        sent = tensor.detach().to(self.mesh.device_type)
        broadcast_(sent, self.all_groups)
        tensor.detach().copy_(sent)

    def total(self, count: Tensor) -> int:
        """The sum over all parts of something counted in each."""
        if not self.splits:
            return int(count)
        return int(sum_(count.to(self.mesh.device_type, torch.int64), self.groups))

    def _spans(self, cuts: int) -> list[range]:
        spans = [range(size) for size in self.shape]
        for split in self.splits[:cuts]:
            spans[split.dim] = split.runs(spans[split.dim])[split.group.rank()]
        return spans


def _needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()
