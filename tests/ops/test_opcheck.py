"""Schemas, fakes and gradients, as torch.compile relies on them."""

import pytest
import torch

from tests.ops.weights import packed_as, random_matrix
from torchsparse_ext.formats import Panels, Slices

OPS = torch.ops.torchsparse_ext


def arguments(name):
    x, weight, bias = (torch.randn(s, requires_grad=True) for s in ((3, 8), (8, 4), (4,)))
    weight, mask = weight.T.detach().requires_grad_(), torch.rand(4, 8) < 0.5
    sparse = packed_as(Slices, random_matrix(4, 8, None), "cpu")
    dense = packed_as(Panels, random_matrix(4, 8, (4, 4, True)), "cpu")
    noise = torch.randint(256, (4, 8), dtype=torch.uint8)
    return {
        "topk_mask": (weight.detach(), 2, 0, True, mask),
        "nm_mask": (weight.detach(), 2, 4, False),
        "apply_mask": (weight, mask),
        "fake_quantize": (weight, 4, 3, True, mask),
        "scheduled_fake_quantize": (weight, torch.tensor(4), None, False, None),
        "stochastic_fake_quantize": (weight, torch.tensor(4), 3, True, noise, mask),
        "full_range_fake_quantize": (weight, torch.tensor(4), 3, noise, mask),
        "deepspeed_fake_quantize": (weight, torch.tensor(4), 2, False, noise),
        "masked_matmul": (x, weight, mask, bias),
        "masked_outer": (torch.randn(3, 4, requires_grad=True), x, mask),
        "pruned_matmul": (x, (weight * mask).detach().requires_grad_(), mask, bias, True),
        "pruned_outer": (torch.randn(3, 4, requires_grad=True), x, mask),
        "rounded_linear": (x.detach(), dense.data, dense.layout, None, 8, True, 0.0, 0),
        "packed_linear": (x, sparse.data, sparse.layout, bias),
        "expert_linear": (x.detach(), dense.data, dense.layout, torch.tensor([1, 0, 1]), 2),
        "packed_lookup": (torch.tensor([[3, 0]]), dense.data, dense.layout),
    }[name]


@pytest.mark.parametrize("name", sorted(OPS))
def test_opcheck(name):
    results = torch.library.opcheck(getattr(OPS, name).default, arguments(name))
    assert set(results.values()) == {"SUCCESS"}
