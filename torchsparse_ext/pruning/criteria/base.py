"""The base class of pruning criteria. The weights that a criterion scores lowest are pruned.

To add one, subclass `Criterion` as a frozen dataclass with a lower-case `name`, and register it:

    @CRITERIA.register
    @dataclass(frozen=True, kw_only=True)
    class RowRelative(Criterion):
        name = "row_relative"
        epsilon: float = 1e-8

        def scores(self, state: MaskState, weight: Tensor) -> Tensor:
            return weight / (weight.norm(dim=1, keepdim=True) + self.epsilon)

Its fields are its options. Recipes and files store them, so each is a hashable JSON value with a
default; check them in `__post_init__`. Once its module is imported (built-in ones are imported in
`__init__.py`), rules, recipes and `load` find it by name. `save` refuses an unregistered class.
A criterion that needs calibration data subclasses `Calibrated` instead.
"""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from ...utils.registry import Registry
from ..patterns import Pattern

# So small that the scaled magnitudes only order the weights whose learned score is still zero.
_TIE_BREAK = 2.0**-90


class MaskState(Protocol):
    """One weight's mask, with the tensors from `Criterion.new_state` as attributes.

    `mask` is true where a weight is kept. It has the weight's shape, except under `Rows`, `Heads`
    and `Channels`, where it is a vector with one entry for each row, head or channel.
    """

    mask: Tensor

    def __getattr__(self, name: str) -> Tensor: ...

    def spread(self, like_mask: Tensor) -> Tensor:
        """Broadcast a tensor of the mask's shape to the weight's shape."""

    def gather(self, like_weight: Tensor) -> Tensor:
        """Average a tensor of the weight's shape down to the mask's shape."""


@dataclass(frozen=True)
class Criterion(ABC):
    """Scores weights for pruning. Only `name` and `scores` are required.

    One instance serves many layers, so it holds only options; tensors belong in `new_state`.
    Every `weight` is an [outputs, inputs] matrix, a convolution's too. Under FSDP or tensor
    parallelism, it may be this rank's shard, and `state` then holds the matching parts.
    """

    name: ClassVar[str]
    signed: ClassVar[bool] = False  # rank scores by value, not by absolute value; needs `regrows`
    observes_gradients: ClassVar[bool] = False  # call `observe` at each optimizer step
    freezes_layer: ClassVar[bool] = False  # keep the layer's weight and bias from training

    @property
    def regrows(self) -> bool:
        """Whether pruned weights can return. If so, masks keep updating after the schedule ends."""
        return True

    @property
    def needs_dense_gradient(self) -> bool:
        """Whether `with_gradients` needs the gradient of pruned weights, else possibly skipped."""
        return False

    @abstractmethod
    def scores(self, state: MaskState, weight: Tensor) -> Tensor:
        """Return a float score for each weight, or for each entry of `state.mask`.

        This runs without gradients at each mask update. `weight` is unmasked; do not change it.
        """

    def check_pattern(self, pattern: Pattern) -> None:  # noqa: B027
        """Raise a ValueError if this criterion cannot be used with `pattern`."""

    def new_state(self, weight: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """Return the initial tensors to keep for one weight, by name. They go in the state dict.

        An `nn.Parameter` is trained by the optimizer, and any other tensor becomes a buffer. Use
        only the arguments' shapes, dtypes and devices: they may be placeholders without values.
        """
        return {}

    def has_learned(self, state: MaskState) -> bool:
        """Return False until training has changed the state, so that the user can be warned."""
        return True

    def updated(self, state: MaskState, weight: Tensor) -> Tensor:
        """Return the weight that the layer should use, such as `weight` plus a low-rank update."""
        return weight

    def with_gradients(
        self, state: MaskState, masked: Tensor, unmasked: Tensor, weight: Tensor
    ) -> Tensor:
        """Return the values of `masked`, with any custom backward pass attached, in each forward.

        `masked` and `unmasked` are the weight after and before this mask. `weight` is the weight
        before all masks and quantization.
        """
        return masked

    def bias_with_gradients(self, state: MaskState, masked: Tensor, unmasked: Tensor) -> Tensor:
        """Return the bias that `Rows` or `Channels` has masked, with any custom backward pass."""
        return masked

    def observe(self, state: MaskState, weight: Tensor, grad: Tensor) -> None:  # noqa: B027
        """Update `state` in place from the weight and its gradient, before an optimizer step."""

    def to_json(self) -> str | dict[str, Any]:
        """Return the criterion as a recipe gives it: just the name, if all options are defaults."""
        return self.name if self == type(self)() else {"type": self.name, **asdict(self)}


def break_ties_by_magnitude(state: MaskState, learned: Tensor, weight: Tensor) -> Tensor:
    """Return the `learned` scores plus a tiny multiple of |weight|, which ranks untrained ones."""
    magnitudes = state.gather(weight.abs()).float()
    return torch.add(
        learned.reshape(magnitudes.shape), magnitudes, alpha=_TIE_BREAK, out=magnitudes
    )


CRITERIA: Registry[Criterion] = Registry("criterion", Criterion)
