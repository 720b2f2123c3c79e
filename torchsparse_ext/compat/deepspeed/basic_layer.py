"""`deepspeed.compression.basic_layer`: the layer classes, at DeepSpeed's import path."""

from ._layers import Conv2dLayer_Compress, Embedding_Compress, LinearLayer_Compress
from ._parallel import ColumnParallelLinear_Compress, RowParallelLinear_Compress
from ._quantizers import QuantAct

__all__ = [
    "ColumnParallelLinear_Compress",
    "Conv2dLayer_Compress",
    "Embedding_Compress",
    "LinearLayer_Compress",
    "QuantAct",
    "RowParallelLinear_Compress",
]
