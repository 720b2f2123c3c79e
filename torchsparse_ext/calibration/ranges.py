"""Sets the static ranges of activations."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from ..distributed.ddp import Replicas
from ..quantization.activations import ActivationQuantizer, share_extremes_
from .batch_runner import BatchRunner


def calibrate_ranges(
    runner: BatchRunner,
    quantizers: Mapping[str, ActivationQuantizer],
    replicas: Replicas,
    advance: Callable[[], None],
) -> None:
    """Set each range to the extremes of its inputs. No input is quantized meanwhile."""

    def without_padding(name: str, x: Tensor) -> Tensor:
        return runner.paddings[batch].tokens(name, x)  # of the batch in the loop below

    for name, quantizer in quantizers.items():
        quantizer.forget_range_()
        quantizer.calibrating_on = partial(without_padding, name)
    try:
        for batch in range(len(runner)):
            runner(batch)
            advance()
    finally:
        for quantizer in quantizers.values():
            quantizer.calibrating_on = None
    if replicas:
        share_extremes_(list(quantizers.values()), replicas.max_)
    for quantizer in quantizers.values():
        quantizer.commit_()
