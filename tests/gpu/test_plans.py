"""A call on a GPU is planned once for its shapes, and is then one launch with nothing around it."""

from contextlib import contextmanager

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode

import torchsparse_ext as tsx
from tests.gpu.machine import IS_MOCK, needs_cuda, needs_triton, needs_two_gpus
from tests.numerics import assert_product_close
from torchsparse_ext import backends, ops
from torchsparse_ext.backends.errors import Unsupported
from torchsparse_ext.ops import _gpu_plans

pytest.importorskip("triton")
import triton

from tests.gpu.mock import triton_driver
from torchsparse_ext.backends.triton import launch, masked_matmul, packed_linear, routes, split_k

pytestmark = [pytest.mark.gpu, needs_cuda, needs_triton]

counts_launches = pytest.mark.skipif(not IS_MOCK, reason="only the mock lists its launches")


@pytest.fixture(autouse=True)
def inference():
    for kernel in (masked_matmul, packed_linear):
        kernel.plan.cache_clear()
    with torch.no_grad():
        yield


class Layer:
    """So deep that its sum is split."""

    def __init__(self, kind, device="cuda", **options):
        options = {"device": device, "dtype": torch.float16} | options
        sparse = tsx.SparseLinear(512, 48, sparsity=0.5, bits=kind[1], **options)
        self.weight, self.bias = sparse.effective_weight(), sparse.bias
        self.module = tsx.PackedLinear.from_dense(sparse) if kind[0] == "packed" else sparse
        self.check()  # a training layer's first call only notes that it is used

    def check(self, x=None):
        """Return the launches of one call, whose result must be right."""
        x = torch.randn(1, 2, 512).to(self.weight) if x is None else x
        triton_driver.launches.clear()
        y = self.module(x)
        assert y.shape == (*x.shape[:-1], 48) and y.is_contiguous() and y.device == x.device
        assert_product_close(y.reshape(-1, 48), x.reshape(-1, 512), self.weight.T, self.bias)
        return list(triton_driver.launches)


KINDS = {("packed", 4): "_packed_linear", ("sparse", None): "_masked_matmul"}
both_kinds = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind[0])


@contextmanager
def op_calls(monkeypatch):
    calls, run = [], backends.run
    with monkeypatch.context() as patch:
        patch.setattr(backends, "run", lambda op, *args: calls.append(op) or run(op, *args))
        yield calls


@counts_launches
@both_kinds
@pytest.mark.parametrize("bias", [False, True])
def test_a_repeated_call_is_one_direct_launch(monkeypatch, kind, bias):
    layer = Layer(kind, bias=bias)
    monkeypatch.setattr(routes, "choose", None)
    with op_calls(monkeypatch) as calls:
        assert layer.check() == layer.check() == [(KINDS[kind], True)]
    assert not calls


@both_kinds
def test_other_shapes_strides_and_addresses_are_not_taken_for_the_planned_ones(kind):
    layer, flat = Layer(kind), torch.randn(4 * 1024 + 1).to("cuda", torch.float16)
    inputs = [flat[1:1025].view(1, 2, 512), flat[:2048].view(1, 2, 1024)[..., ::2], flat[:512]]
    inputs += [flat[:1024].view(512, 2).T, flat[:1024].view(2, 512), flat[:0].view(0, 512)]
    for x in (*inputs, *inputs[:2], None):
        layer.check(x)


@counts_launches
def test_a_variant_for_unaligned_tensors_is_not_kept():
    layer, flat = Layer(("packed", 4)), torch.randn(513).to("cuda", torch.float16)
    calls = [layer.check(x)[0][1] for x in (flat[1:], flat[:-1], flat[1:], flat[:-1])]
    assert calls == [False, False, False, True]


@both_kinds
def test_a_wrong_argument_gets_the_ops_error_after_a_right_one(kind):
    layer = Layer(kind)
    x = torch.randn(1, 2, 512).to(layer.weight)
    for wrong, error in [(x[..., :256], ValueError), (x.float(), TypeError), (x.cpu(), ValueError)]:
        with pytest.raises(error, match=r"packed_linear|masked_matmul"):
            layer.module(wrong)
    layer.module.bias = torch.nn.Parameter(layer.bias[:24])
    with pytest.raises(ValueError, match=r"bias must have shape \[48\]"):
        layer.module(x)


@both_kinds
def test_a_plan_yields_to_whatever_needs_the_op(monkeypatch, kind):
    layer = Layer(kind)
    x = torch.randn(1, 2, 512).to(layer.weight)
    for context in (torch.autocast("cuda"), torch.profiler.profile(), BaseTorchFunctionMode()):
        with op_calls(monkeypatch) as calls, context:
            layer.check(x)
        assert len(calls) == 1
    with tsx.use_backend("reference"):
        assert not layer.check(x)


@both_kinds
@pytest.mark.parametrize("tokens", [2, 200])
@torch.enable_grad()
def test_gradients_pass_a_planned_call_and_a_write_to_its_result(kind, tokens):
    layer = Layer(kind)
    x, grad = (torch.randn(1, tokens, size).to(layer.weight) for size in (512, 48))
    layer.module(x.requires_grad_()).mul_(2).backward(grad / 2)
    assert_product_close(x.grad[0], grad[0], layer.weight)
    if kind[0] == "sparse":
        assert_product_close(layer.module.weight.grad, grad[0].T, x[0], mask=layer.module.mask)


def test_a_plan_follows_its_mask(monkeypatch):
    choices, choose = [], routes.choose
    monkeypatch.setattr(routes, "choose", lambda *args: choices.append(1) or choose(*args))
    x, weight = (torch.randn(size, 64).to("cuda", torch.float16) for size in (2, 32))
    mask = weight > 0
    for change, planned in [(lambda: 0, 1), (lambda: 0, 1), (mask.logical_not_, 2)]:
        change()
        assert_product_close(ops.masked_matmul(x, weight, mask), x, (weight * mask).T)
        assert len(choices) == planned
    mask.data = mask[:16].clone()
    with pytest.raises(ValueError, match="mask must have shape"):
        ops.masked_matmul(x, weight, mask)


def test_plans_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(_gpu_plans, "_MOST_PLANS", 2)
    layer = Layer(("packed", None))
    for tokens in range(1, 6):
        layer.check(torch.randn(tokens, 512).to(layer.weight))
        assert 0 < len(_gpu_plans._PLANS) <= 2


@both_kinds
def test_a_kernel_that_does_not_fit_the_card_leaves_the_call_to_the_reference(monkeypatch, kind):
    def refuse(*_):
        raise Unsupported("its tiles do not fit this card")

    layer = Layer(kind)
    monkeypatch.setattr(launch.Launch, "__call__", refuse)
    assert not layer.check()


@needs_two_gpus
@both_kinds
def test_a_gpu_that_is_not_the_current_one(kind):
    layers = [Layer(kind, f"cuda:{index}") for index in range(2)]
    for layer in layers * 2:
        assert layer.check() == [(KINDS[kind], True)] * IS_MOCK
    assert torch.cuda.current_device() == 0


def test_only_the_default_stream_shares_a_workspace():
    row = routes.lookup("packed_linear", 2, 1, skipping=False)[0]
    workspace = split_k.split(1, 1024, 8, row, torch.device("cuda", 0)).workspace
    assert workspace()[1] is workspace()[1]
    with torch.cuda.stream(torch.cuda.Stream()):
        assert workspace()[1] is not workspace()[1]
        Layer(("packed", 4)).check()


def test_a_profilers_hook_sees_every_launch():
    layer, hooks = Layer(("packed", 4)), triton.knobs.runtime.launch_enter_hook
    hooks.add(hook := (seen := []).append)
    try:
        launches = layer.check()
    finally:
        hooks.remove(hook)
    assert launches == [("_packed_linear", False)] if IS_MOCK else len(seen) == 1


def test_the_probe_accepts_this_triton_and_no_other_way_of_launching():
    class Reordered:
        def __getitem__(self, grid):
            return lambda *args, stream: self.run(stream, *grid, self.function, *args)

    class Renamed:
        def __getitem__(self, grid):
            return self.launcher

    assert launch._runs_directly(triton.compiler.CompiledKernel)
    assert not any(map(launch._runs_directly, (Reordered, Renamed, type(None))))


@both_kinds
def test_if_the_probe_fails_triton_launches_as_usual(monkeypatch, kind):
    monkeypatch.setattr(launch, "_runs_directly", lambda kernel_class: False)
    assert Layer(kind).check() == [(KINDS[kind], False)] * IS_MOCK
