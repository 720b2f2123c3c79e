"""The tensor operations that the layers are made of. Each is a `torch.library` op."""

from . import _deepspeed_fake_quantize, _full_range_fake_quantize  # exported programs call these
from ._fake_quantize import fake_quantize
from ._masked_matmul import masked_matmul
from ._nm_mask import nm_mask
from ._packed_linear import packed_linear
from ._topk_mask import topk_mask

__all__ = ["fake_quantize", "masked_matmul", "nm_mask", "packed_linear", "topk_mask"]
