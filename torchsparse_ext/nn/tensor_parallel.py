"""What a training layer computes with when it is called with a weight that is still sharded."""

from typing import Any

from torch import Tensor

from ..distributed import Sharding, is_sharded
from ..utils.errors import warn
from .sharded import like_weight, matrix_sharding
from .sparse import SparseLayer


def effective_weight(layer: SparseLayer) -> Tensor:
    """Return the masked and quantized weight as a DTensor, with its gradient."""
    sharding, period = matrix_sharding(layer), layer.quantization_period()
    if not sharding.fits(period) and sharding.fits((1, 1)):
        warn(
            f"{type(layer).__name__}({layer.extra_repr()}): its quantization groups cross the edge "
            "between two shards, so its weight is gathered in every call; choose a group_size "
            "that divides each shard's inputs, and no structured pattern for those."
        )
    return like_weight(
        layer, lambda p: p.kind.from_matrix(p._effective_matrix(), p.weight.shape), period
    )


# As `torch.compiler.disable` does, without importing the compiler: a graph ends at this call.
effective_weight._torchdynamo_disable = True  # type: ignore[attr-defined]


def effective_input(layer: SparseLayer, input: Any) -> Tensor:
    """Return the masked and quantized input. Features are gathered: a token's range spans them."""
    if not is_sharded(input) or (layer.input_pruning is layer.activation_quantizer is None):
        return layer._effective_input(input)
    sharding = Sharding.of(input)
    working = sharding.along(tuple(range(input.dim() - 1)), input.shape)
    values = working.operand(input, tuple(range(input.dim())))
    return sharding.adopt(working.wrap(layer._effective_input(values)))
