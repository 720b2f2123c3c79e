"""A layer's grid and its current width."""

from typing import Any

import torch
from torch import Tensor

from ..transform import Transform
from .grids import Grid


class Quantization(Transform):
    """`bits` is the width in use: 0 until a schedule starts, and `target_bits` once it has ended.

    Scales follow from the weights on every call, so there is no range that could go stale.
    """

    bits: Tensor

    def __init__(self, device: torch.device, grid: Grid, target_bits: int) -> None:
        super().__init__()
        self.grid, self.target_bits = grid, target_bits
        with torch.inference_mode(False):
            self.register_buffer("bits", torch.tensor(target_bits, device=device))

    def settings(self) -> dict[str, Any]:
        return {"bits": self.target_bits, **self.grid.settings()}

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state)
        bits = state.get("bits")
        if bits is not None and bits.numel() == 1 and int(bits) != 0:
            self.grid.check("the checkpoint's width", int(bits))
