"""Fused blocks: the blocks of a packed model, run natively. See docs/fusion.md."""

from . import decoders, encoders  # each registers its architectures
from .blocks import describe_fusion, fuse_blocks, unfuse_blocks
from .switch import use_fusion
