"""What the rest needs of torch.distributed. Nothing here knows about pruning or quantization.

`torch.distributed.tensor` takes as long to import as all of us, so functions import it themselves.
"""

from .sharding import Axes, Sharding, are_finite, assign_, count_nonzero, is_sharded, local, whole

__all__ = [
    "Axes",
    "Sharding",
    "are_finite",
    "assign_",
    "count_nonzero",
    "is_sharded",
    "local",
    "whole",
]
