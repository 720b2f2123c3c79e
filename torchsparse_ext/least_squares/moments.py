"""Statistics of a layer's inputs and target outputs, accumulated during calibration."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.paging import paged

_BAND = 512  # the Gram matrix is symmetric, so only its upper part is computed, in row bands


class Regression(NamedTuple):
    """The least-squares problem of one weight, as means over tokens of inputs x and targets t.

    If the layer has a bias, which can absorb their means, x and t are centred.
    """

    mean_squares: Tensor  # x * x, [inputs]
    gram: Tensor | None = None  # x' x, [inputs, inputs]
    cross: Tensor | None = None  # t' x, [outputs, inputs]
    importance: Tensor | None = None  # the weight of each output's error, [outputs]
    noise: float = 0.0  # the variance that rounding a typical token to 8 bits adds to each input
    tokens: int = 0  # how many the means are over


class Moments:
    """Weighted sums over the tokens of one input, which several layers may share.

    Inputs are summed relative to the first batch's mean, so that a large mean costs no precision.
    `matrix` is a weight that reads them, and `outputs` is the number of features of each target.
    """

    def __init__(self, matrix: Tensor, outputs: Mapping[Any, int], *, with_gram: bool) -> None:
        features, zeros = matrix.shape[1], partial(matrix.new_zeros, dtype=torch.float32)
        self.tokens, self._weight, self._ranges = 0, zeros(()), zeros(())
        self._origin, self._sum, self._squares = zeros(features), zeros(features), zeros(features)
        self._gram = zeros(features, features) if with_gram else None
        # The sums of t, and of t' x.
        self.targets = {key: (zeros(n), zeros(n, features)) for key, n in outputs.items()}

    def add_(self, x: Tensor, targets: Mapping[Any, Tensor], weights: Tensor | None) -> None:
        """Add a batch. `x` and each of `targets` have one row per token."""
        if not len(x):
            return
        if not self.tokens:
            self._origin = x.float().mean(0)
        x = x.float()
        weights = x.new_ones(len(x)) if weights is None else weights.to(x.device)
        self._ranges += weights @ (x.amax(1).clamp_(min=0) - x.amin(1).clamp_(max=0))
        x = x - self._origin
        weighted = x * weights[:, None]
        self.tokens += len(x)
        self._weight += weights.sum()
        self._sum += weighted.sum(0)
        self._squares += (weighted * x).sum(0)
        if self._gram is not None:
            for start in range(0, x.shape[1], _BAND):
                band = slice(start, start + _BAND)
                self._gram[band, start:].addmm_(weighted[:, band].T, x[:, start:])
        for key, t in targets.items():
            total, cross = self.targets[key]
            total.addmv_(t.T, weights)
            cross.addmm_(t.T, weighted)

    def drop_targets_(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self.targets.pop(key, None)

    def all_reduce_(self, sum_: Callable[[Tensor], Tensor]) -> None:
        """Combine the statistics of ranks with the same targets, by the in-place all-reduce."""
        self.tokens = int(sum_(self._sum.new_tensor([self.tokens], dtype=torch.int64)))
        weight, origin = self._weight.clone(), self._origin
        if not self.tokens:
            return
        self._origin = sum_(origin * weight) / sum_(self._weight)
        shift = origin - self._origin  # moves this rank's tokens to the common origin
        moved = self._sum + weight * shift
        sum_(self._squares.addcmul_(shift, self._sum + moved))
        if self._gram is not None:
            sum_(self._gram.addr_(shift, moved).addr_(self._sum, shift))
        self._sum = sum_(moved)
        sum_(self._ranges)
        for total, cross in self.targets.values():
            sum_(cross.addr_(total, shift))
            sum_(total)

    def page_(self) -> None:
        """Move the Gram matrix out of a paged model's memory, once all batches have been added."""
        self._gram = None if self._gram is None else paged(self._gram)

    @property
    def is_finite(self) -> bool:
        sums = [self._squares, *(total for total, _ in self.targets.values())]
        return all(bool(tensor.isfinite().all()) for tensor in sums)

    def regression(self, key: Hashable, importance: Tensor | None, *, centred: bool) -> Regression:
        """Return the least-squares problem for target `key`. An unknown key gives no `cross`."""
        offset = self._sum / self._weight
        mean = torch.zeros_like(offset) if centred else self._origin + offset
        variances = (self._squares / self._weight - offset.square()).clamp_(min=0)
        gram = cross = None
        if self._gram is not None:
            gram = self._gram.triu().add_(self._gram.triu(1).T).div_(self._weight)
            gram = paged(gram.addr_(offset, offset, alpha=-1).addr_(mean, mean))
        if key in self.targets:
            total, cross = self.targets[key]
            cross = cross.addr(total, mean - offset).div_(self._weight)
        # Averaged before it is squared, so that a few tokens with huge outliers do not set it.
        step = float(self._ranges / self._weight) / 255
        mean_squares = variances + mean.square()
        return Regression(mean_squares, gram, cross, importance, step**2 / 12, self.tokens)

    def best_bias(self, key: Hashable, weight: Tensor) -> Tensor:
        """Return the bias that minimizes the error of `weight` on the target `key`."""
        mean = self._origin + self._sum / self._weight
        return self.targets[key][0] / self._weight - weight @ mean
