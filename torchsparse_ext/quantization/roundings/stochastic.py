"""Unbiased rounding: up or down at random, in proportion to the distance from each neighbour."""

import torch
from torch import Tensor

from .base import ROUNDINGS, NoiseRounding


@ROUNDINGS.register
class Stochastic(NoiseRounding):
    name = "stochastic"

    def draw_(self, noise: Tensor, generator: torch.Generator) -> Tensor:
        return noise.random_(generator=generator)
