"""The ops under each way that torch has of calling them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from tests.numerics import assert_outputs_close
from tests.ops.weights import packed_as, random_matrix
from torchsparse_ext import ops
from torchsparse_ext.formats import Panels, Plain, Slices

LAYOUTS = {"plain": (Plain, None), "slices": (Slices, None), "panels": (Panels, (4, 8, True))}


def packed(name):
    return packed_as(LAYOUTS[name][0], random_matrix(5, 16, LAYOUTS[name][1]), "cpu")


@pytest.fixture(params=["masked_matmul", "fake_quantize", *LAYOUTS])
def op_and_slope(request):
    """An op as a function of a [..., 16], and the linear function that is its derivative."""
    weight, mask = torch.randn(5, 16), torch.rand(5, 16) < 0.5
    if request.param == "masked_matmul":
        return lambda x: ops.masked_matmul(x, weight, mask), lambda x: F.linear(x, weight * mask)
    if request.param == "fake_quantize":
        return lambda x: ops.fake_quantize(
            x, 4, 8, mask=mask[0].expand_as(x)
        ), lambda x: x * mask[0]
    own = packed(request.param)
    return lambda x: ops.packed_linear(x, own), lambda x: F.linear(x, own.decode())


def test_the_result_may_be_changed_in_place(op_and_slope):
    op, slope = op_and_slope
    x = torch.randn(2, 3, 16, requires_grad=True)
    (grad,) = torch.autograd.grad(op(x).mul_(2).sum(), x)
    assert_outputs_close(grad, 2 * torch.autograd.grad(slope(x).sum(), x)[0])


def test_forward_mode_derivatives(op_and_slope):
    op, slope = op_and_slope
    x, tangent = torch.randn(2, 3, 16)
    value, derivative = torch.func.jvp(op, (x,), (tangent,))
    assert_outputs_close(value, op(x))
    assert_outputs_close(derivative, slope(tangent))
    with forward_ad.dual_level():
        dual = op(forward_ad.make_dual(x, tangent))
        assert_outputs_close(forward_ad.unpack_dual(dual).tangent, slope(tangent))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients(op_and_slope):
    x = torch.randn(3, 16)
    ours, exact = (torch.vmap(torch.func.grad(lambda x, f=f: f(x).sum()))(x) for f in op_and_slope)
    assert_outputs_close(ours, exact)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tracers_see_a_packed_product(layout):
    weight, (first, second) = packed(layout), torch.randn(2, 3, 16)

    def product(x):
        return ops.packed_linear(x, weight)

    compiled = torch.compile(product, fullgraph=True, backend="eager")
    jit = [torch.jit.trace(product, first)] if hasattr(torch.jit, "trace") else []  # 2.16 lacks it
    for traced in (make_fx(product)(first), *jit, compiled):
        assert_outputs_close(traced(second), F.linear(second, weight.decode()))


def test_a_packed_product_of_unusual_tensors():
    weight, x = packed("slices"), torch.randn(5, 16)
    expected = F.linear(x, weight.decode())
    assert_outputs_close(ops.packed_linear(torch.complex(x, -x).conj().imag, weight), expected)
    zeros = torch._efficientzerotensor(5, 16)
    assert not ops.packed_linear(zeros, weight).any()
    jagged = torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged)
    assert_outputs_close(ops.packed_linear(jagged, weight).values(), expected)


def test_the_profiler_sees_a_packed_product():
    weight = packed("slices")
    with torch.profiler.profile() as profile:
        ops.packed_linear(torch.ones(16), weight)
    assert "torchsparse_ext::packed_linear" in {event.name for event in profile.events()}


def test_numpy_integers_are_whole_numbers():
    x, four = torch.randn(3, 8), np.int64(4)
    assert torch.equal(ops.fake_quantize(x, four, four), ops.fake_quantize(x, 4, 4))
    assert torch.equal(ops.topk_mask(x, four), ops.topk_mask(x, 4))
    assert torch.equal(ops.nm_mask(x, 2, four), ops.nm_mask(x, 2, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.topk_mask(x.numpy(), 2), "scores must be a tensor, found ndarray"),
        (lambda x: ops.topk_mask(x, 2.0), "k must be a whole number, found 2.0"),
        (lambda x: ops.nm_mask(x, 2, "4"), "m must be a whole number"),
        (lambda x: ops.fake_quantize(x.tolist(), 4, 4), "x must be a tensor, found list"),
        (lambda x: ops.masked_matmul(x, x, None), "mask must be a tensor, found NoneType"),
        (lambda x: ops.packed_linear(x, x), "packed_weight of a packed layer, found Tensor"),
    ],
)
def test_arguments_of_the_wrong_type_are_named(call, message):
    with pytest.raises(TypeError, match=message):
        call(torch.ones(4, 4))
