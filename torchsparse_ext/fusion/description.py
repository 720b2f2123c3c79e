"""What a transformer block computes and how it is called, in terms of its own modules.

csrc/cpu/blocks.h has the formulas. An architecture is a function from a block to its `Description`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn


class NotFusable(Exception):
    """Says why a block, or one call of it, must take the block's own `forward`."""


class Part(NamedTuple):
    """A linear layer, or the outputs from `start` to `stop` parts in `whole` of it."""

    layer: nn.Module | Tensor  # a tensor is the [outputs, inputs] weight of a layer with no module
    start: int = 0
    stop: int = 1
    whole: int = 1
    bias: Tensor | None = None  # for a layer whose bias is held elsewhere
    scaled_by: tuple[nn.Module, str] | None = None  # a module that multiplies by that parameter


Linear = nn.Module | Part


def split(
    layer: nn.Module | Tensor, *shares: int, bias: Tensor | None = None
) -> tuple[Linear, ...]:
    """Divide a layer's outputs in these proportions."""
    edges = pairwise(accumulate(shares, initial=0))
    return tuple(Part(layer, start, stop, sum(shares), bias) for start, stop in edges)


class RmsNorm(NamedTuple):
    """A module that divides by the root mean square, and multiplies by gain_offset + `weight`."""

    module: nn.Module
    epsilon: float
    gain_offset: float = 0


Norm = nn.Module | RmsNorm  # a module alone is an nn.LayerNorm


class Attention(NamedTuple):
    norm: Norm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    head_size: int
    scale: float
    # The rest is for decoders.
    cache_index: int = 0
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    output_norm: Norm | None = None
    soft_cap: float = 0


class FeedForward(NamedTuple):
    norm: Norm
    up: Linear
    down: Linear
    activation: Callable[[Tensor], Tensor]
    multiplier: Linear | None = None
    output_norm: Norm | None = None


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
    cache: str | None = None  # a block that takes one is a decoder's
    rotary: str | None = None  # cosines and sines, each [batch, tokens, features]

    def check_names(self, given: dict[str, Any], *known: str | None) -> None:
        """Raise NotFusable for an argument other than the mask, the ignored and the `known`."""
        for name, value in given.items():
            is_known = name == self.mask or name in known or name in self.ignored
            if not (is_known or value is None or value is False):
                raise NotFusable(f"it was given {name}")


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
