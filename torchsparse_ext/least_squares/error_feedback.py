"""Prunes or quantizes a weight input by input, adjusting the later inputs to cancel each error.

This is the recursion of Optimal Brain Surgeon, in the order used by GPTQ (Frantar et al., 2022) and
SparseGPT (Frantar and Alistarh, 2023). Weights are [inputs, outputs] here, so that the weights of
one input are contiguous.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..utils.paging import paged

INPUTS_PER_UPDATE = 64  # how many inputs pass their errors on to the rest in one matrix product

# Given an input's index and its weights, returns their pruned or quantized values.
ReplaceInput = Callable[[int, Tensor], Tensor]


def damped(gram: Tensor, damping: float) -> Tensor:
    """Return `gram` with `damping` times its mean diagonal added, so it can be inverted.

    An input that is always zero would otherwise make it singular.
    """
    return with_ridge(gram, damping * (float(gram.diagonal().mean()) or 1.0))


def with_ridge(gram: Tensor, ridge: Tensor | float) -> Tensor:
    """Return a copy of `gram` with `ridge` added to its diagonal."""
    gram = gram.clone()
    gram.diagonal().add_(ridge)
    return gram


def reordered(gram: Tensor, order: Tensor) -> Tensor:
    """Return the Gram matrix of the inputs in this order."""
    return paged(gram[order[:, None], order])


def cholesky(gram: Tensor) -> Tensor:
    """Return the lower Cholesky factor, adding damping if float error made `gram` indefinite."""
    factor, failed = torch.linalg.cholesky_ex(gram)
    for damping in (1e-4, 1e-3, 1e-2, 1e-1, 1.0):
        if failed:
            factor, failed = torch.linalg.cholesky_ex(damped(gram, damping))
    if failed:
        raise ValueError("its inputs are too large for float32 statistics; scale them down")
    return factor


def solve(gram: Tensor, rhs: Tensor) -> Tensor:
    """Return x such that `gram @ x = rhs`. Torch 2.8 has no `cholesky_solve` on MPS."""
    factor = cholesky(gram)
    half = torch.linalg.solve_triangular(factor, rhs, upper=False)
    return torch.linalg.solve_triangular(factor.T, half, upper=True)


def inverse_of(gram: Tensor) -> Tensor:
    factor = cholesky(gram)
    if not gram.is_mps:  # which torch 2.8 gives no `cholesky_inverse`
        return torch.cholesky_inverse(factor)
    identity = torch.eye(len(gram), device=gram.device)
    half = torch.linalg.solve_triangular(factor, identity, upper=False)
    return half.T @ half


def compensation_factors(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return (moves, costs) for the Gram matrix of a layer's inputs.

    `moves[i, j]` is the change to input j's weights per unit of error in those of an earlier input
    i. `costs[i]` is the squared output error that such a unit leaves after these changes.
    """
    # With inputs reversed, inverting the factor of `gram` gives the upper factor of its inverse.
    upper = cholesky(paged(gram.flip(0, 1))).flip(0, 1)
    pivots = upper.diagonal().clone()
    upper = paged(upper.div_(pivots))
    identity = torch.eye(len(gram), device=gram.device)
    out = identity if gram.is_cpu else None  # LAPACK solves in place
    moves = torch.linalg.solve_triangular(upper, identity, upper=True, unitriangular=True, out=out)
    return paged(moves.contiguous()), pivots.square()


def compensate_range_(
    weight: Tensor, moves: Tensor, run: range, replace_input: ReplaceInput
) -> None:
    """Replace each row i in `run` by `replace_input(i, weight[i])`, and adjust later rows."""
    errors = weight.new_empty(len(run), weight.shape[1])
    for error, i in zip(errors, run, strict=True):
        replaced = replace_input(i, weight[i])
        torch.sub(replaced, weight[i], out=error)
        weight[i] = replaced
        weight[i + 1 : run.stop].addr_(moves[i, i + 1 : run.stop], error)
    weight[run.stop :].addmm_(moves[run.start : run.stop, run.stop :].T, errors)


def input_ranges(count: int, stride: int = INPUTS_PER_UPDATE) -> list[range]:
    """Split `range(count)` into consecutive ranges of at most `stride`."""
    return [range(start, min(start + stride, count)) for start in range(0, count, stride)]
