"""Grids."""

from .default import DefaultGrid

__all__ = ["DefaultGrid"]
