"""The API of `deepspeed.compression`, with MoQ and snip_momentum. It does not need DeepSpeed."""

from ._moq import Quantizer
from ._parallel import ColumnParallelLinear_Compress, RowParallelLinear_Compress
from ._quantizers import QuantAct
from ._recipe import to_recipe
from .basic_layer import Conv2dLayer_Compress, Embedding_Compress, LinearLayer_Compress
from .compress import init_compression, redundancy_clean, student_initialization
from .config import get_compression_config
from .helper import (
    compression_preparation,
    convert_conv1d_to_linear,
    fix_compression,
    generate_pruners,
    is_module_compressible,
    module_replacement,
    recursive_getattr,
    recursive_setattr,
    register_on_step_begin,
    rewrite_optimizer_step,
)
from .scheduler import compression_scheduler
from .utils import AsymQuantizer, BinaryQuantizer, SymQuantizer, TernaryQuantizer, TopKBinarizer

__all__ = [
    "AsymQuantizer",
    "BinaryQuantizer",
    "ColumnParallelLinear_Compress",
    "Conv2dLayer_Compress",
    "Embedding_Compress",
    "LinearLayer_Compress",
    "QuantAct",
    "Quantizer",
    "RowParallelLinear_Compress",
    "SymQuantizer",
    "TernaryQuantizer",
    "TopKBinarizer",
    "compression_preparation",
    "compression_scheduler",
    "convert_conv1d_to_linear",
    "fix_compression",
    "generate_pruners",
    "get_compression_config",
    "init_compression",
    "is_module_compressible",
    "module_replacement",
    "recursive_getattr",
    "recursive_setattr",
    "redundancy_clean",
    "register_on_step_begin",
    "rewrite_optimizer_step",
    "student_initialization",
    "to_recipe",
]
