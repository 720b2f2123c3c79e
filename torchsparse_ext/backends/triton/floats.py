"""Float conversions and products that mean the same compiled and interpreted.

Triton's interpreter holds bfloat16 as integers: it misrounds conversions, and does arithmetic on
the bits. So under it, and only there, bfloat16 is converted by hand and computed in float32.
Its fused multiply-add is not fused, so that is done in float64. In 3.9 a comparison of scalars
corrupts any mask it is part of, so the kernels give such a scalar an axis first.
"""

import triton
import triton.language as tl

from . import launch

INTERPRETED = tl.constexpr(launch.INTERPRETED)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert float32 to `dtype`, rounding to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def saturate(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert without overflow, as a scale rounded up can carry the top code out of range."""
    if dtype == tl.float16:
        largest = 65504.0
    elif dtype == tl.bfloat16:
        largest = 3.3895313892515355e38
    else:
        largest = 3.4028234663852886e38
    return narrow(tl.clamp(x, -largest, largest, propagate_nan=tl.PropagateNan.ALL), dtype)


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if INTERPRETED and a.dtype == tl.bfloat16:
        return narrow(widen(a) - widen(b), tl.bfloat16)
    else:
        return a - b


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Return a * b + c in float32, without rounding the product."""
    if INTERPRETED:
        return (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:
        return tl.fma(a, b, c)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return total + a @ b in full float32, where Triton's default would be TF32."""
    if INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total, input_precision="ieee")
