"""Sharded tensors, DDP and FSDP. Nothing here knows about pruning or quantization.

`torch.distributed.tensor` takes as long to import as this whole library, so the functions that need
it import it themselves.
"""

from .sharding import Axes, Sharding, are_finite, assign_, count_nonzero, is_sharded, local, whole
