"""DeepSpeed's grid for activations, which files name. Its grid for weights is in `compat`."""

import math
from typing import Any

import torch
from torch import Tensor

from ...ops._deepspeed_fake_quantize import Scheme, round_groups
from ...ops._straight_through import straight_through
from .base import GRIDS, Grid


@GRIDS.register
class DeepSpeedActivationGrid(Grid):
    name, has_static_range = "deepspeed", True

    def check(self, where: str, bits: Any) -> None:
        raise ValueError(f"{where}: for weights on DeepSpeed's grid, use compat.deepspeed.")

    def quantize_activations(self, x: Tensor, bits: Tensor | int, bounds: Tensor | None) -> Tensor:
        if x.numel() == 0:
            return x
        scheme: Scheme = "symmetric" if self.symmetric else "asymmetric"
        groups = math.prod(x.shape[:-1]) if bounds is None else 1
        ends = None if bounds is None else (bounds[0], bounds[1])
        rounded = round_groups(x, scheme, bits, groups, ends)[0]
        if isinstance(bits, Tensor):
            rounded = torch.where(bits > 0, rounded, x.detach())
        return straight_through(rounded, x)
