"""Sets the static ranges of activations."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from ..distributed.ddp import Replicas
from ..quantization.activations import ActivationQuantizer, share_extremes_
from .feed import Feed


def calibrate_ranges(
    feed: Feed,
    quantizers: Mapping[str, ActivationQuantizer],
    replicas: Replicas,
    advance: Callable[[], None],
) -> None:
    """To the extremes of their inputs, with no input rounded meanwhile."""

    def without_padding(name: str, x: Tensor) -> Tensor:
        return feed.padding.tokens(name, x)

    for name, quantizer in quantizers.items():
        quantizer.forget_range_()
        quantizer.calibrating_on = partial(without_padding, name)
    try:
        for batch in range(len(feed)):
            feed(batch)
            advance()
    finally:
        for quantizer in quantizers.values():
            quantizer.calibrating_on = None
    if replicas:
        share_extremes_(list(quantizers.values()), replicas.max_)
    for quantizer in quantizers.values():
        quantizer.commit_()
