"""Least-squares code shared by the calibrated pruning criteria and roundings."""
