"""What a transformer block computes and how it is called, in terms of its own modules.

csrc/cpu/blocks.h has the formulas. An architecture is a function from a block to its `Description`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn


class NotFusable(Exception):
    """Says why a block, or one call of it, must take the block's own `forward`."""


class Part(NamedTuple):
    """A linear layer, or one of several equal parts of its outputs."""

    layer: nn.Module | Tensor  # a tensor is the [outputs, inputs] weight of a layer with no module
    place: int = 0
    parts: int = 1
    bias: Tensor | None = None  # for a layer whose bias is held elsewhere
    scaled_by: tuple[nn.Module, str] | None = None  # a module that multiplies by that parameter


Linear = nn.Module | Part


def split(layer: nn.Module | Tensor, count: int, bias: Tensor | None = None) -> list[Linear]:
    return [Part(layer, index, count, bias) for index in range(count)]


class Attention(NamedTuple):
    norm: nn.Module
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    head_size: int
    scale: float


class FeedForward(NamedTuple):
    norm: nn.Module
    up: Linear
    down: Linear
    activation: Callable[[Tensor], Tensor]
    multiplier: Linear | None = None


@dataclass(frozen=True)
class Signature:
    """The meaning of a block's arguments after the first, which is its input.

    Any argument not named here must be None or False.
    """

    mask: str | None = None  # of queries by keys
    padding_mask: str | None = None  # [batch, keys]; both masks then follow torch's conventions
    score_bias: str | None = None  # [batch, heads, queries, keys]
    # Whether it calls `scaled_dot_product_attention`, where True in a mask allows attention, and
    # `is_causal` works without a mask. Otherwise a mask is added to the scores.
    uses_sdpa: bool = False
    ignored: frozenset[str] = frozenset()
    is_batch_first: bool = True
    returns_tuple: bool = False


class Description(NamedTuple):
    attention: Attention
    feed_forward: FeedForward
    norms_first: bool
    signature: Signature


Describe = Callable[[Any], Description]
Function = TypeVar("Function", bound=Describe)

# By the full name of the block's class, so that no library need be imported.
_ARCHITECTURES: dict[str, Describe] = {}


def architecture(*class_names: str) -> Callable[[Function], Function]:
    """Register a function that describes the blocks of these classes."""

    def register(describe: Function) -> Function:
        _ARCHITECTURES.update(dict.fromkeys(class_names, describe))
        return describe

    return register


def architecture_of(cls: type) -> Describe | None:
    """Return the function that describes exactly this class. A subclass may compute anything."""
    return _ARCHITECTURES.get(f"{cls.__module__}.{cls.__qualname__}")
