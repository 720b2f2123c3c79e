"""What layers and ranking ask of a criterion."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from ...utils.registry import Registry
from ..patterns import Pattern

# Scaled by this, magnitudes only order the weights whose learned score is still zero.
_TIE_BREAK = 2.0**-90


class MaskState(Protocol):
    """One weight's mask, with the tensors of the criterion's `new_state` as attributes."""

    mask: Tensor

    def __getattr__(self, name: str) -> Tensor: ...

    def spread(self, like_mask: Tensor) -> Tensor: ...

    def gather(self, like_weight: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Criterion(ABC):
    """It holds options only. What it learns of a weight lives on that weight's `Pruning`.

    Weights are seen as [outputs, inputs] throughout.
    """

    name: ClassVar[str]
    signed: ClassVar[bool] = False  # else it is the magnitudes of the scores that rank
    observes_gradients: ClassVar[bool] = False
    freezes_layer: ClassVar[bool] = False

    @property
    def regrows(self) -> bool:
        """Whether pruned units compete again, in updates that go on after the schedule's end."""
        return True

    @property
    def needs_dense_gradient(self) -> bool:
        """Whether `with_gradients` wants the gradient at pruned weights too."""
        return False

    @abstractmethod
    def scores(self, state: MaskState, weight: Tensor) -> Tensor:
        """In the shape of `weight`, or of `state.mask`."""

    def check_pattern(self, pattern: Pattern) -> None:  # noqa: B027
        """Raises a ValueError if the two have no meaning together."""

    def new_state(self, weight: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """Parameters, which the optimizer trains, and plain tensors, which become buffers."""
        return {}

    def has_learned(self, state: MaskState) -> bool:
        """False while `scores` can only fall back on magnitude."""
        return True

    def updated(self, state: MaskState, weight: Tensor) -> Tensor:
        """The weight with whatever the criterion adds to it."""
        return weight

    def with_gradients(
        self, state: MaskState, masked: Tensor, unmasked: Tensor, weight: Tensor
    ) -> Tensor:
        """The values of `masked`, with the criterion's own paths for their gradient.

        `unmasked` is the same before this mask, and `weight` before any mask or grid.
        """
        return masked

    def bias_with_gradients(self, state: MaskState, masked: Tensor, unmasked: Tensor) -> Tensor:
        """The same for the bias of pruned rows."""
        return masked

    def observe(self, state: MaskState, weight: Tensor, grad: Tensor) -> None:  # noqa: B027
        """Sees the weight before each optimizer step, and the gradient of that step."""

    def to_json(self) -> str | dict[str, Any]:
        """As a recipe has it: the name alone while all options are at their defaults."""
        return self.name if self == type(self)() else {"type": self.name, **asdict(self)}


def falling_back_on_magnitude(state: MaskState, learned: Tensor, weight: Tensor) -> Tensor:
    magnitudes = state.gather(weight.abs()).float()
    return torch.add(
        learned.reshape(magnitudes.shape), magnitudes, alpha=_TIE_BREAK, out=magnitudes
    )


CRITERIA: Registry[Criterion] = Registry("criterion", Criterion)
