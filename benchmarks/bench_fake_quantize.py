"""Times masking and symmetric int4 fake quantization in groups of 128, forward only."""

import pytest
import torch

from torchsparse_ext import ops

from .harness import SHAPES, THREADS, Work, equal, plural


def formula(weight, mask):
    """Quantize with torch ops. The mask is a float tensor, which is faster eager or compiled."""
    groups = (weight * mask).view(-1, 128)
    scales = groups.abs().amax(1, keepdim=True) / 7
    scales = ((scales.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
    levels = (groups / scales.clamp(min=1e-38)).round().clamp(-7, 7)
    return (levels * scales).view_as(weight)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("threads", THREADS)
def bench_mask_and_int4(compare, shape, threads):
    torch.set_num_threads(threads)
    torch.compiler.reset()
    weight, mask = torch.randn(shape), torch.rand(shape) < 0.5
    float_mask, target = mask.float(), torch.empty(shape)
    compiled = torch.compile(formula, dynamic=False)
    compiled(weight, float_mask)

    def check(name, ours, theirs):
        equal(name, weight if name in ("copy_", "clone") else ours, theirs)

    compare(
        "Mask and fake quantization",
        plural(threads, "thread"),
        lambda: ops.fake_quantize(weight, 4, 128, mask=mask),
        {
            "eager": lambda: formula(weight, float_mask),
            "torch.compile": lambda: compiled(weight, float_mask),
            "clone": weight.clone,
            "copy_": lambda: target.copy_(weight),
        },
        check=check,
        work=Work(nbytes=2 * weight.nbytes + mask.nbytes),
        seconds=1,
    )
