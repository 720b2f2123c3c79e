"""Kernel layouts: how a kernel holds a compressed weight in memory."""
