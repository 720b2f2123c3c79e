"""Collectives on tensors of any shape and dtype, in forms that both gloo and NCCL have."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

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
    """From the first rank of each group in turn. A mask travels as bits."""
    tensor, is_mask = tensor.detach(), tensor.dtype == torch.bool
    sent = _as_bits(tensor) if is_mask else tensor.contiguous()
    for group in groups:
        dist.broadcast(sent, dist.get_global_rank(group, 0), group)
    tensor.copy_(_as_mask(sent, tensor.shape) if is_mask else sent)


def join(local_part: Tensor, dim: int, lengths: Sequence[int], group: Group) -> Tensor:
    """All ranks' pieces, which have `lengths` along `dim`, end to end. A mask travels as bits."""
    shapes = [(*local_part.shape[:dim], length, *local_part.shape[dim + 1 :]) for length in lengths]
    counts, is_mask = (
        [torch.Size(shape).numel() for shape in shapes],
        local_part.dtype == torch.bool,
    )
    padded = pad_last(local_part.reshape(local_part.numel()), max(counts))
    sent = _as_bits(padded) if is_mask else padded.contiguous()
    received = list(sent.new_empty(len(shapes), len(sent)))
    dist.all_gather(received, sent, group)
    pieces = [
        _as_mask(row, torch.Size(shape)) if is_mask else row[:count].view(shape)
        for row, shape, count in zip(received, shapes, counts, strict=True)
    ]
    return torch.cat(pieces, dim)


def _as_bits(mask: Tensor) -> Tensor:
    return pack_bits(mask.flatten().view(torch.uint8), 1)


def _as_mask(bits: Tensor, shape: torch.Size) -> Tensor:
    return unpack_bits(bits, 1, shape.numel()).view(torch.bool).view(shape)
