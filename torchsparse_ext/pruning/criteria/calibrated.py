"""The base class of criteria that prune from calibration data, without training.

Declare and register one as `base.py` describes, but write `solve` instead of `scores`.
`wanda.py` is the smallest example.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from ...least_squares.moments import Regression
from ..patterns import Pattern
from .base import Criterion, MaskState


class PruningRequest(NamedTuple):
    """What `Calibrated.solve` must prune one layer to, and the function that sets its mask."""

    pattern: Pattern
    kept: Tensor  # [outputs, inputs]; true for the weights that none of the layer's masks prunes
    current_sparsity: float
    sparsity: float  # the target
    # `rank(scores, sparsity)` takes a non-negative score for each weight, and prunes the lowest by
    # the pattern and scope. It returns the new `kept`. Each call starts again from the mask that
    # the layer had before `solve`, and the layer keeps the mask of the last call.
    rank: Callable[[Tensor, float], Tensor]


@dataclass(frozen=True)
class Calibrated(Criterion):
    """A criterion whose masks change only in `Compressor.calibrate`. Pruned weights stay pruned."""

    # Collect `Regression.gram`. If False, the values that `solve` returns are not stored.
    needs_gram: ClassVar[bool] = True
    # Collect `Regression.cross`, from the layer's outputs before this calibration. It is still
    # None for a tied weight or a grouped convolution.
    needs_targets: ClassVar[bool] = False
    regrows = False

    @property
    def needs_sensitivity(self) -> bool:
        """Whether to collect `Regression.importance`, which costs a backward pass."""
        return False

    def scores(self, state: MaskState, weight: Tensor) -> Tensor:
        """Return `weight` unchanged, since `PruningRequest.rank` passes the scores in its place."""
        return weight

    @abstractmethod
    def solve(self, weight: Tensor, data: Regression, request: PruningRequest) -> Tensor:
        """Prune one layer, and return its new weight, which the caller then masks.

        `weight` is a masked float32 [outputs, inputs] copy. `data` has the statistics of the
        layer's inputs. The last call of `request.rank` must be at `request.sparsity`.
        """


def input_norms(data: Regression) -> Tensor:
    """Return each input's root mean square, kept above zero so that dead inputs still rank."""
    return (data.mean_squares + 1e-10 * (float(data.mean_squares.mean()) or 1.0)).sqrt()
