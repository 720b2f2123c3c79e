"""Writes a packed model for another runtime, with the very same codes. See docs/runtimes.md."""

from .writing import export
