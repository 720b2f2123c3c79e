"""Least-squares tools that calibrated criteria and roundings share."""
