"""A layer's grid and its current width."""

from typing import Any

import torch
from torch import Tensor

from ..distributed import Axes, assign_, is_sharded, local
from ..formats import Matrix
from ..ops._apply_mask import apply_mask
from ..transform import Transform, count_from_tensor
from ..utils.errors import check_number
from .grids.default import Encoded, Grid, Submatrix


class WeightQuantizer(Transform):
    """`bits` is the width in use: 0 until a schedule starts, and `target_bits` once it has ended.

    Scales follow from the weights on every call, so there is no range that could go stale.
    `float_share` is how much of the unrounded weight is blended in. `noise` is this step's draw
    for stochastic rounding, so that every use of the weight within a step sees the same values.
    """

    bits: Tensor
    float_share: Tensor | None
    noise: Tensor | None

    def __init__(
        self,
        like: Tensor,
        grid: Grid,
        target_bits: int,
        *,
        stochastic: bool = False,
        blends: bool = False,
    ) -> None:
        super().__init__()
        self.grid, self.target_bits = grid, target_bits
        self._last_set = (target_bits, 0.0, 0)
        with torch.inference_mode(False):
            share = like.new_zeros((), dtype=torch.float32) if blends else None
            noise = like.new_full(like.shape, 128, dtype=torch.uint8) if stochastic else None
            self.register_buffer("bits", torch.tensor(target_bits, device=like.device))
        self.register_buffer("float_share", share)
        self.register_buffer("noise", noise)

    def settings(self) -> dict[str, Any]:
        options = {"stochastic": self.noise is not None, "blends": self.float_share is not None}
        chosen = {name: True for name, is_on in options.items() if is_on}
        return {"bits": self.target_bits, **self.grid.settings(), **chosen}

    @property
    def is_rowwise(self) -> bool:
        return self.noise is None and self.grid.is_rowwise

    @property
    def is_blending(self) -> bool:
        return self.float_share is not None and bool(self.float_share > 0)

    def set_(self, bits: int, float_share: float = 0.0, seed: int = 0) -> None:
        self._last_set = (bits, float_share, seed)
        self.bits.fill_(bits)
        if self.float_share is not None:
            self.float_share.fill_(float_share)
        if (noise := self.noise) is not None and bits and not noise.is_meta:
            # A generator of its own: ranks agree, a run resumes, and dropout draws what it would.
            generator = torch.Generator(noise.device).manual_seed(seed)
            if is_sharded(noise):
                assign_(noise, local(noise).new_empty(noise.shape).random_(generator=generator))
            else:
                noise.random_(generator=generator)

    def axes(self) -> dict[str, Axes]:
        return {} if self.noise is None else {"noise": (0, 1)}

    def quantize(self, weight: Tensor, mask: Tensor | None, order: Tensor | None = None) -> Tensor:
        """With `order`, groups are formed as if the columns stood in that order."""
        if order is None:
            rounded = self.grid.fake_quantize(weight, self.bits, mask, self.noise)
        else:
            kept, noise = (t if t is None else t.index_select(1, order) for t in (mask, self.noise))
            rounded = self.grid.fake_quantize(weight.index_select(1, order), self.bits, kept, noise)
            rounded = rounded.index_select(1, order.argsort())
        if self.float_share is None:
            return rounded
        return rounded.lerp(apply_mask(weight, mask), self.float_share.to(weight.dtype))

    def encode(self, weight: Tensor, mask: Tensor | None, kept: Submatrix) -> Encoded:
        if bits := int(self.bits):
            return self.grid.encode(weight, bits, mask, self.noise, kept)
        return Encoded(Matrix.of_floats(kept.of(apply_mask(weight, mask))))

    def reset_(self) -> None:
        if self.noise is not None:
            local(self.noise).fill_(128)
        self.set_(*self._last_set)

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state)
        if "bits" in state and (bits := count_from_tensor("its width", state["bits"])):
            self.grid.check("the checkpoint's width", bits)
        if (share := state.get("float_share")) is not None and share.numel() == 1:
            check_number("its float_share", share.item(), 0, 1)
