"""Hands a packed 2:4 weight of 16-bit floats to torch's cuSPARSELt kernels, where they are faster.

Whether they are depends on the card, the shape and the library's release, and each call costs the
host far more than one to cuBLAS. So the first large product of each size runs both ways, and the
faster is used from then on. The compressed copy is kept only once it has won.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import KernelLayout
from ..memo import SEES_WRITES, Memo

# Below this many multiply-adds cuBLAS has finished before cuSPARSELt has planned its call.
TRIED_FROM = 2**33
REQUIRED_SPEED_UP = 1.05  # or it is not worth the copy
SIDE_MULTIPLE, TOKEN_MULTIPLE = 16, 8

# torch's public wrapper of these adds a tensor subclass's dispatch to every call. Without them, or
# without the version counter that reveals a stale copy, every product stays on cuBLAS.
_PRIVATE_NAMES = ("_cslt_compress", "_cslt_sparse_mm")


@dataclass
class _Trials:
    is_eligible: bool
    compressed: Tensor | None = None
    won: dict[int, bool] = field(default_factory=dict)  # by the bit length of the token count


_TRIALS: Memo[_Trials] = Memo()


def linear(layout: KernelLayout, data: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    if (weight := layout.decode(data)).dtype is not x.dtype:
        weight = weight.to(x.dtype)
    if (
        x.dtype == layout.encoding.dtype != torch.float32
        and x.numel() * layout.encoding.rows >= TRIED_FROM
        and not torch.are_deterministic_algorithms_enabled()  # timings could pick either way
    ):
        rows = x.reshape(-1, x.shape[-1])
        if (compressed := _compressed_if_faster(data, weight, rows, bias)) is not None:
            return _sparse_linear(rows, compressed, bias).view(*x.shape[:-1], len(weight))
    return F.linear(x, weight, bias).contiguous()


def _compressed_if_faster(
    data: Tensor, weight: Tensor, x: Tensor, bias: Tensor | None
) -> Tensor | None:
    trials, size = _TRIALS.get(data), len(x).bit_length()
    if (trials is None or size not in trials.won) and _may_synchronize(x.device):
        trials = trials or _TRIALS.set(data, _Trials(_is_present() and _is_two_of_four(weight)))
        trials.won[size] = trials.is_eligible and _sparse_wins(trials, weight, x, bias)
    return trials.compressed if trials and trials.won.get(size) else None


def _sparse_wins(trials: _Trials, weight: Tensor, x: Tensor, bias: Tensor | None) -> bool:
    expected = F.linear(x, weight, bias).float()
    try:
        known = trials.compressed
        compressed = torch._cslt_compress(weight) if known is None else known
        error = (_sparse_linear(x, compressed, bias) - expected).norm()
    except (RuntimeError, TypeError):  # no kernel or memory for it, or a changed signature
        return False
    if not error <= 2 * torch.finfo(x.dtype).eps * expected.norm():
        return False
    sparse = _seconds(lambda: _sparse_linear(x, compressed, bias), x.device)
    if sparse * REQUIRED_SPEED_UP > _seconds(lambda: F.linear(x, weight, bias), x.device):
        return False
    trials.compressed = compressed
    return True


def _sparse_linear(x: Tensor, compressed: Tensor, bias: Tensor | None) -> Tensor:
    spare = -len(x) % TOKEN_MULTIPLE
    padded = (F.pad(x, (0, 0, 0, spare)) if spare else x).contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch._cslt_sparse_mm(compressed, padded.T, bias=bias, transpose_result=True)[: len(x)]


def _is_two_of_four(weight: Tensor) -> bool:
    if any(side % SIDE_MULTIPLE for side in weight.shape):
        return False
    return bool(((weight != 0).view(-1, 4).sum(1, dtype=torch.uint8) <= 2).all())


@cache
def _is_present() -> bool:
    has_names = SEES_WRITES and all(hasattr(torch, name) for name in _PRIVATE_NAMES)
    return has_names and torch.backends.cusparselt.is_available()


def _may_synchronize(device: torch.device) -> bool:
    """Return False off the default stream, where a CUDA graph could come to own the copy."""
    return torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


def _seconds(call: Callable[[], Tensor], device: torch.device) -> float:
    """Time five calls on the host's clock, so that their launch overhead counts."""
    torch.cuda.synchronize(device)
    start = time.perf_counter()
    for _ in range(5):
        call()
    torch.cuda.synchronize(device)
    return time.perf_counter() - start
