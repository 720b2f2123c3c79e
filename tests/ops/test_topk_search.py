"""Inputs that are hard on the CPU's search for a threshold."""

import pytest
import torch

from tests.ops.test_topk_mask import DISTRIBUTIONS, LONG, by_sorting
from torchsparse_ext import ops
from torchsparse_ext.ops._topk_mask import topk_mask_preferring


@pytest.mark.parametrize("threads", [2, 3])
def test_a_negative_threshold_on_several_threads(device, set_threads, threads):
    set_threads(threads)
    for size in range(LONG, LONG + 6):
        scores, prefer, k = torch.randn(size), torch.rand(size) < 0.25, 3 * size // 4
        assert torch.equal(ops.topk_mask(scores, k), by_sorting(scores, k))
        tiers = scores.double().abs() + 100 * prefer
        assert torch.equal(topk_mask_preferring(scores, k, None, prefer), by_sorting(tiers, k))


@pytest.mark.parametrize("absolute", [False, True])
def test_rows_that_are_nothing_like_the_one_before(device, absolute):
    makers = [*DISTRIBUTIONS.values(), lambda size: 2.0 ** torch.randint(-140, 127, (size,))]
    rows = [
        make(300) * scale for scale in (1, 1e-30, -1e20, 1) for make in makers for _ in range(2)
    ]
    scores = torch.stack(rows)
    for k in (1, 30, 150, 299):
        mask = ops.topk_mask(scores, k, dim=1, absolute=absolute)
        assert torch.equal(mask, by_sorting(scores, k, 1, absolute))
