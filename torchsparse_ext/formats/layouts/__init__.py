"""Kernel layouts: how a kernel holds a compressed weight in memory."""

from . import panels, plain, slices  # each registers its layouts
