"""Sets the static ranges of activations."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from ..distributed.ddp import Replicas
from ..distributed.fsdp import has_shards
from ..model.rollback import restoring
from ..quantization.activations import ActivationQuantizer, share_extremes_
from ..utils.progress import tracked
from .batch import Batch


def calibrate_ranges(
    batches: Sequence[Batch], quantizers: Mapping[str, ActivationQuantizer], replicas: Replicas
) -> None:
    """Set each range to the extremes of its inputs. No input is quantized meanwhile."""
    if has_shards(batches[0].model) and not replicas.agree_on(len(batches)):
        raise ValueError(
            f"calibrate() got {len(batches)} batches here and another number on some other rank; "
            "a sharded model runs on all ranks together, so give each as many."
        )

    def without_padding(name: str, x: Tensor) -> Tensor:
        return batch.padding.tokens(name, x)  # of the batch in the loop below

    with restoring(quantizers.values(), "calibrating_on"):
        for name, quantizer in quantizers.items():
            quantizer.forget_range_()
            quantizer.calibrating_on = partial(without_padding, name)
        for batch in tracked("Finding ranges", batches):
            batch.run()
    share_extremes_(list(quantizers.values()), replicas.max_)
    for quantizer in quantizers.values():
        quantizer.commit_()
