"""How near one model's outputs are to another's, accumulated batch by batch."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .outputs import Metric

_VALUES_AT_ONCE = 1 << 22  # a language model's logits are too many to copy whole


class Mean:
    """The mean of values that come in batches, and its standard error."""

    def __init__(self) -> None:
        self._batches: list[tuple[int, float, float]] = []  # count, sum and sum of squares

    def add_(self, values: Tensor) -> None:
        values = values.cpu().double()
        self._batches.append((len(values), float(values.sum()), float(values.square().sum())))

    @property
    def count(self) -> int:
        return sum(count for count, _, _ in self._batches)

    @property
    def value(self) -> float:
        return sum(total for _, total, _ in self._batches) / self.count

    @property
    def standard_error(self) -> float:
        """The larger of two estimates: for independent rows, and for independent batches."""
        mean = self.value
        by_row = sum(squares for _, _, squares in self._batches) - self.count * mean**2
        by_batch = sum((total - count * mean) ** 2 for count, total, _ in self._batches)
        return math.sqrt(max(by_row, by_batch)) / self.count


class Concordance:
    """Lin's concordance correlation of two series of scores: 1 only if they are equal.

    Pearson's would overlook a shift or a scaling, which matter wherever a score meets a threshold.
    """

    def __init__(self) -> None:
        self._pairs: list[Tensor] = []

    def add_(self, pairs: Tensor) -> None:
        self._pairs.append(pairs.cpu().double())

    @property
    def count(self) -> int:
        return sum(map(len, self._pairs))

    @property
    def value(self) -> float:
        return self._by_row().value

    @property
    def standard_error(self) -> float:
        return self._by_row().standard_error

    def _by_row(self) -> Mean:
        expected, found = torch.cat(self._pairs).unbind(1)
        spread = expected.var(correction=0) + found.var(correction=0)
        spread += (expected.mean() - found.mean()).square()
        rows = Mean()
        rows.add_((1 - (found - expected).square() / spread.clamp(min=1e-300)).nan_to_num(0.0))
        return rows


def new_tally(metric: Metric) -> Mean | Concordance:
    return Concordance() if metric == "correlation" else Mean()


def reference_of(metric: Metric, matrix: Tensor) -> Tensor:
    """Return what `closeness` needs of the original's outputs. Of logits, that is little."""
    return matrix.argmax(1) if metric == "agreement" else matrix


def closeness(metric: Metric, reference: Tensor, found: Tensor) -> Tensor:
    """Return what the metric's tally takes for each row. A row with a NaN counts as all wrong."""
    reference = reference.to(found.device)
    if metric == "agreement":
        largest, answers = found.max(1)
        return (answers == reference) & ~largest.isnan()
    if metric == "correlation":
        return torch.cat([reference.float(), found.float()], 1)
    cosines = [
        F.cosine_similarity(a, b, eps=1e-30).nan_to_num(0.0).masked_fill((a == b).all(1), 1)
        for a, b in _pieces(reference, found)
    ]
    return torch.cat(cosines).clamp_(-1, 1)


def divergences(expected: Tensor, found: Tensor) -> Tensor:
    """Return each row's KL divergence of the `found` logits from the `expected` ones, in nats."""
    rows = []
    for ours, theirs in _pieces(found, expected.to(found.device)):
        ours, theirs = ours.log_softmax(1), theirs.log_softmax(1)
        rows.append((theirs.exp() * torch.where(theirs.isneginf(), 0, theirs - ours)).sum(1))
    return torch.cat(rows).nan_to_num(torch.inf, torch.inf).clamp_(min=0)


def _pieces(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    rows = max(1, _VALUES_AT_ONCE // first.shape[1])
    for a, b in zip(first.split(rows), second.split(rows), strict=True):
        yield a.float(), b.float()
