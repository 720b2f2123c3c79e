"""Chooses rules for a model: by its kind, or by a search for a given fidelity."""

from .recommending import recommend
