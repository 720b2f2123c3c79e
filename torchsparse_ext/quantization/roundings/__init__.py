"""Roundings."""
