"""Settles a weight one input at a time, passing each error on to the inputs still free.

This is the recursion of Optimal Brain Surgeon, as GPTQ (Frantar et al., 2022) and SparseGPT
(Frantar and Alistarh, 2023) order it. Weights are [inputs, outputs] here, so that an input's are
contiguous.
"""

from collections.abc import Callable

import torch
from torch import Tensor

STRIDE = 64  # inputs that pass their errors to the rest in one matrix product

Settle = Callable[[int, Tensor], Tensor]


def damped(gram: Tensor, damping: float) -> Tensor:
    """With the share `damping` of its mean diagonal added, so that dead inputs do no harm."""
    gram = gram.clone()
    gram.diagonal().add_(damping * (float(gram.diagonal().mean()) or 1.0))
    return gram


def cholesky(gram: Tensor) -> Tensor:
    """The lower factor. Where rounding has left `gram` indefinite, it gets more damping."""
    factor, failed = torch.linalg.cholesky_ex(gram)
    for damping in (1e-4, 1e-3, 1e-2, 1e-1, 1.0):
        if failed:
            factor, failed = torch.linalg.cholesky_ex(damped(gram, damping))
    if failed:
        raise ValueError("its inputs are too large for float32 statistics; scale them down")
    return factor


def feedback(gram: Tensor) -> tuple[Tensor, Tensor]:
    """How input i's error moves each later input, in row i; and the cost of a unit error there."""
    # Reversed, the factor of `gram` inverts into the upper factor of its inverse.
    upper = cholesky(gram.flip(0, 1)).flip(0, 1)
    identity = torch.eye(len(gram), device=gram.device)
    pivots = upper.diagonal()
    moves = torch.linalg.solve_triangular(upper / pivots, identity, upper=True, unitriangular=True)
    return moves.contiguous(), pivots.square()


def settle_run_(weight: Tensor, moves: Tensor, run: range, settle: Settle) -> None:
    """Replaces each `weight[i]` in `run` by `settle(i, weight[i])`, and adjusts all after it."""
    errors = weight.new_empty(len(run), weight.shape[1])
    for error, i in zip(errors, run, strict=True):
        settled = settle(i, weight[i])
        torch.sub(settled, weight[i], out=error)
        weight[i] = settled
        weight[i + 1 : run.stop].addr_(moves[i, i + 1 : run.stop], error)
    weight[run.stop :].addmm_(moves[run.start : run.stop, run.stop :].T, errors)


def runs(count: int, stride: int = STRIDE) -> list[range]:
    return [range(start, min(start + stride, count)) for start in range(0, count, stride)]
