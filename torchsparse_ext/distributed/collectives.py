"""Collectives on tensors of any shape and dtype, in forms that both gloo and NCCL have."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.scalars import note_present_value
from ..formats.bits import pack_bits, pad_last, unpack_bits

Group = dist.ProcessGroup


def sum_(tensor: Tensor, groups: Iterable[Group]) -> Tensor:
    for group in groups:
        dist.all_reduce(tensor, dist.ReduceOp.SUM, group)
    return tensor


def max_(tensor: Tensor, groups: Iterable[Group]) -> Tensor:
    for group in groups:
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor


def broadcast_(tensor: Tensor, groups: Iterable[Group]) -> None:
    """Overwrite `tensor` with that of the first rank of each group in turn."""
    sent = _encode(tensor.detach())
    for group in groups:
        dist.broadcast(sent, dist.get_global_rank(group, 0), group)
    tensor.detach().copy_(_decode(sent, tensor.shape, tensor.dtype))
    note_present_value(tensor)


def join(shard: Tensor, dim: int, lengths: Sequence[int], group: Group) -> Tensor:
    """Gather all ranks' shards, whose sizes along `dim` are `lengths`, and concatenate them."""
    shapes = [torch.Size([*shard.shape[:dim], n, *shard.shape[dim + 1 :]]) for n in lengths]
    sent = _encode(pad_last(shard.flatten(), max(shape.numel() for shape in shapes)))
    received = list(sent.new_empty(len(shapes), len(sent)))
    dist.all_gather(received, sent, group)
    shards = [_decode(row, shape, shard.dtype) for row, shape in zip(received, shapes, strict=True)]
    return torch.cat(shards, dim)


def _encode(tensor: Tensor) -> Tensor:
    """Flatten a tensor for sending. A mask is sent at one bit an entry."""
    flat = tensor.contiguous().flatten()
    return pack_bits(flat.view(torch.uint8), 1) if tensor.dtype == torch.bool else flat


def _decode(sent: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Undo `_encode`, and drop any padding."""
    flat = unpack_bits(sent, 1, shape.numel()).view(dtype) if dtype == torch.bool else sent
    return flat[: shape.numel()].view(shape)
