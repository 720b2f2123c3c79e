"""DeepSpeed's grids, which `compat.deepspeed` trains on and files therefore record.

With L = 2^bits, a group's range is cut into L steps, not L - 1, so its top is clipped by about one.
Scales are float32, and a group that has no range is left as it is.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ...formats import Encoding, Matrix
from ...formats.matrix import saturate
from ...ops._apply_mask import apply_mask
from ...ops._library import define
from .default import Encoded, Grid, Submatrix, dither

Scheme = Literal["symmetric", "asymmetric", "ternary", "binary"]

MAX_BITS = 32


def round_groups(
    x: Tensor,
    scheme: Scheme,
    bits: int | Tensor,
    groups: int,
    bounds: tuple[Tensor, Tensor] | None = None,
    noise: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`x` on the grid, in `groups` equal runs of its flattening; and each group's scale."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    values = x.detach().reshape(groups, -1).to(dtype)
    if scheme in ("ternary", "binary"):
        magnitudes = values.abs()
        levels, scale = values.sign(), magnitudes.mean(1, keepdim=True)
        if scheme == "ternary":
            large = magnitudes > 0.7 * scale
            levels, count = levels * large, large.sum(1, keepdim=True).clamp(min=1)
            scale = (magnitudes * large).sum(1, keepdim=True) / count
        return saturate(levels * scale, x.dtype).view(x.shape), scale

    steps = 2.0**bits
    low, high = (end.to(dtype) for end in bounds or values.aminmax(dim=1, keepdim=True))
    if scheme == "symmetric":
        scale = torch.maximum(low.abs(), high) / (steps / 2)
        lowest = torch.zeros_like(scale) - steps / 2
        levels = values / scale
    else:
        scale = high / steps - low / steps
        lowest = (low / scale).round()
        levels = (values - lowest * scale) / scale
    levels = (levels if noise is None else levels + dither(noise).reshape(levels.shape)).round()
    levels = (levels if scheme == "symmetric" else levels + lowest).clamp(
        lowest, lowest + steps - 1
    )
    rounded = torch.where(scale == 0, values, levels * scale)
    return saturate(rounded, x.dtype).view(x.shape), scale


def scheme_for(bits: int, symmetric: bool) -> Scheme:
    """The one that weights get at this width."""
    if bits < 3:
        return "ternary" if bits == 2 else "binary"
    return "symmetric" if symmetric else "asymmetric"


@dataclass(frozen=True)
class DeepSpeedGrid(Grid):
    """`groups` is how many groups a weight has, which may straddle its rows; None is one a row."""

    sees_mask = False
    groups: int | None
    symmetric: bool

    @property
    def is_rowwise(self) -> bool:
        return self.groups is None

    def settings(self) -> dict[str, Any]:
        return {"grid": "deepspeed", "groups": self.groups, "symmetric": self.symmetric}

    def check(self, where: str, bits: Any) -> None:
        if type(bits) is not int or not 1 <= bits <= MAX_BITS:
            raise ValueError(
                f"{where}: bits must be a whole number from 1 to {MAX_BITS}, found {bits!r}."
            )
        if bits < 3 and not self.symmetric:
            raise ValueError(f"{where}: {bits}-bit weights need symmetric quantization.")

    def fake_quantize(
        self, weight: Tensor, bits: Tensor, mask: Tensor | None, noise: Tensor | None
    ) -> Tensor:
        groups = self.groups or weight.shape[:-1].numel()
        return apply_mask(_op(weight, bits, groups, self.symmetric, noise), mask)

    def encode(
        self, weight: Tensor, bits: int, mask: Tensor | None, noise: Tensor | None, kept: Submatrix
    ) -> Encoded:
        rounded, scales = self.round_rows(weight, bits, noise)
        rounded, scales = kept.of(apply_mask(rounded, mask)), Submatrix(kept.rows).of(scales)
        return encode_rounded(rounded, scales, bits, self.symmetric)

    def round_rows(
        self, weight: Tensor, bits: int, noise: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The rounded weight, and its scales as [rows, 1] if no row has more than one."""
        rows, groups = len(weight), self.groups or len(weight)
        scheme = scheme_for(bits, self.symmetric)
        rounded, scales = round_groups(weight, scheme, bits, groups, noise=noise)
        return rounded, None if rows % groups else scales.repeat_interleave(rows // groups, 0)


def encode_rounded(weight: Tensor, scales: Tensor | None, bits: int, symmetric: bool) -> Encoded:
    """Codes for a weight that lies on the grid of `scales`; floats where codes would not be exact.

    Kernels take bfloat16 scales, so each scale is split into a power of two and a row factor.
    """
    floats = Encoded(Matrix.of_floats(weight))
    if scales is None or bits > 8:
        return floats
    rows, cols = weight.shape
    scales = torch.where(scales > 0, scales, 1).to(weight.device)
    powers = (scales.view(torch.int32) & 0x7F800000).view(torch.float32)
    encoding, levels = Encoding(rows, cols, weight.dtype, bits, cols, symmetric), weight / scales
    zero_points = None if symmetric else -levels.round().amin(1, keepdim=True).clamp(max=0)
    codes = levels.round() + (encoding.zero_code or 0 if zero_points is None else zero_points)
    top = 2 ** max(bits, 2) - 1
    matrix = Matrix(
        encoding,
        codes.clamp(0, top).to(torch.uint8).contiguous(),
        powers.bfloat16(),
        None if zero_points is None else zero_points.clamp(max=top).to(torch.uint8),
    )
    factors = scales / powers
    if not torch.equal((matrix.decode() * factors).to(weight.dtype), weight):
        return floats
    return Encoded(matrix, factors.flatten())


def _compute(
    weight: Tensor, bits: Tensor, groups: int, symmetric: bool, noise: Tensor | None
) -> Tensor:
    if not (width := int(bits)) or weight.numel() == 0:
        return weight.clone(memory_format=torch.contiguous_format)
    return round_groups(weight, scheme_for(width, symmetric), width, groups, noise=noise)[0]


_op = define(
    "deepspeed_fake_quantize(Tensor weight, Tensor bits, SymInt groups, bool symmetric, "
    "Tensor? noise) -> Tensor",
    _compute,
    lambda weight, *_: weight.new_empty(weight.shape),
    lambda ctx, inputs, output: None,
    lambda ctx, grad: (grad, *[None] * 4),
)
