"""Times 4-bit fake quantization in groups of 128. The upper limit is a copy's bandwidth."""

import pytest

from torchsparse_ext import ops
from torchsparse_ext.backends.reference.fake_quantize import divide, round_scale_up
from torchsparse_ext.formats import DTYPES

from ..harness import equal
from .timing import Work, random

GROUP = 128


def eager(x, mask, symmetric):
    """Quantize with as few torch ops as possible, ignoring special cases such as zero groups."""
    groups = (x if mask is None else x * mask).float().view(-1, GROUP)
    if symmetric:
        scale = round_scale_up(divide(groups.abs().amax(1, keepdim=True), 7))
        levels = (groups / scale).round_()
    else:
        low, high = groups.aminmax(dim=1, keepdim=True)
        scale = round_scale_up(divide(high - low, 15))
        zero = (-low / scale).round_()
        levels = (groups / scale).round_().clamp_(-zero, 15 - zero)
    return levels.mul_(scale).to(x.dtype).view(x.shape)


@pytest.mark.parametrize(("symmetric", "masked"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize("dtype", DTYPES)
def bench_fake_quantize(race, size, dtype, symmetric, masked):
    side = size(8192)

    def make():
        return random(side, side, dtype=DTYPES[dtype]), random(side, side) > 0 if masked else None

    race(
        "GPU fake quantization",
        f"{dtype}, {'symmetric' if symmetric else 'asymmetric'}" + ", masked" * masked,
        lambda x, mask: ops.fake_quantize(x, 4, GROUP, symmetric=symmetric, mask=mask),
        {"eager": lambda x, mask: eager(x, mask, symmetric)},
        make,
        check=equal,
        work=Work(side**2 * (2 * DTYPES[dtype].itemsize + masked)),
        target="3x, and 80% of ceiling",
    )
