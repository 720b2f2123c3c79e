"""N:M masks."""

import torch
from torch import Tensor

from .. import backends
from ._checks import ANY_FLOAT, check_dtype, check_tensors, whole_number
from ._library import define


def nm_mask(scores: Tensor, n: int, m: int, *, absolute: bool = False) -> Tensor:
    """Return a bool mask of the `n` highest scores in each run of `m` along the last dimension.

    Ties go to the lowest index, and NaN ranks highest. With `absolute`, magnitudes are ranked.
    """
    check_tensors("nm_mask", scores=scores)
    n, m = whole_number("nm_mask", "n", n), whole_number("nm_mask", "m", m)
    return _op(scores.detach(), n, m, absolute)


def _check(scores: Tensor, n: int, m: int) -> None:
    check_dtype("nm_mask", "scores", scores, ANY_FLOAT)
    if m < 1 or not 0 <= n <= m:
        raise ValueError(f"nm_mask: needs 0 <= n <= m and m >= 1, found n={n}, m={m}.")
    if scores.dim() == 0 or scores.shape[-1] % m:
        raise ValueError(
            f"nm_mask: the last dimension must be divisible by m={m}, "
            f"found shape {list(scores.shape)}."
        )


def _fake(scores: Tensor, n: int, m: int, absolute: bool) -> Tensor:
    _check(scores, n, m)
    return scores.new_empty(scores.shape, dtype=torch.bool)


def _compute(scores: Tensor, n: int, m: int, absolute: bool) -> Tensor:
    _check(scores, n, m)
    mask = backends.run("topk_mask", scores.device, scores.reshape(-1, m), n, absolute, None)
    return mask.reshape(scores.shape).contiguous()


_op = define("nm_mask(Tensor scores, int n, int m, bool absolute) -> Tensor", _compute, _fake)
