"""Which kernels layers reach, and that each gives what the plain computation does."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import torchsparse_ext as tsx
from tests.numerics import assert_outputs_close
from torchsparse_ext.backends import modes
from torchsparse_ext.backends.native import extension
from torchsparse_ext.backends.native.cpu import fast_path
from torchsparse_ext.backends.native.cpu.packed import product
from torchsparse_ext.ops import _packed_linear

pytestmark = pytest.mark.filterwarnings("ignore:None of this compressor's rules needs calibration")


@pytest.fixture
def kernels_called(monkeypatch):
    """The names of the native kernels that run from here on."""
    if extension.FAILURE is not None:
        pytest.skip(extension.FAILURE)
    called, real = [], extension.cpu_kernels()

    class Spy:
        def __getattr__(self, name):
            return lambda *arguments: called.append(name) or getattr(real, name)(*arguments)

    monkeypatch.setattr(extension, "builds", lambda: {"spy": Spy()})
    monkeypatch.setattr(extension, "chosen_isa", lambda: "spy")
    with tsx.use_backend("native"):
        yield called
    fast_path._prepare.cache_clear()
    product.cache_clear()


def gradients(model, x):
    model(x).square().sum().backward()
    return [x.grad, *(p.grad for p in model.parameters() if p.requires_grad)]


@pytest.mark.parametrize(
    ("criterion", "bits", "sparse_weight_gradient"),
    [
        ("magnitude", None, True),
        ("magnitude", 4, True),
        ("movement", None, False),
        ("pst", None, False),
        (tsx.Magnitude(regrow=True), 4, False),
    ],
)
def test_training_goes_sparse(kernels_called, criterion, bits, sparse_weight_gradient):
    model, x = nn.Sequential(nn.Linear(256, 300)), torch.randn(2, 5, 256, requires_grad=True)
    quantize = [tsx.Quantize("0", bits)] if bits else []
    tsx.compress(model, [tsx.Prune("0", 0.8, criterion=criterion), *quantize])
    with tsx.use_backend("reference"):
        expected = gradients(copy.deepcopy(model), copy.deepcopy(x))
    assert_outputs_close(gradients(model, x), expected)
    assert kernels_called.count("slices_linear") == 2
    assert ("slices_outer" in kernels_called) == sparse_weight_gradient


def test_a_run_goes_sparse_as_its_mask_does(kernels_called):
    model, x = nn.Sequential(nn.Linear(256, 256)), torch.randn(4, 256)
    compressor = tsx.compress(model, [tsx.Prune("0", 0.9, schedule=tsx.Schedule(end=4))])
    went_sparse = []
    for _ in range(5):
        kernels_called.clear()
        assert_outputs_close(model(x), F.linear(x, model[0].effective_weight(), model[0].bias))
        went_sparse.append("slices_linear" in kernels_called)
        compressor.step()
    assert went_sparse == [False, False, True, True, True]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("sparsity", "kernel"), [(0.5, "integer_panels_linear"), (0.9, "integer_slices_linear")]
)
def test_rounded_inputs(kernels_called, tmp_path, sparsity, kernel, symmetric, static):
    def build():
        return nn.Sequential(nn.Linear(200, 40))

    activations = tsx.QuantizeActivations("0", static=static, symmetric=symmetric)
    compressor = tsx.compress(
        build(), [tsx.Prune("0", sparsity), tsx.Quantize("0", 8), activations]
    )
    x = torch.randn(3, 7, 200) + 1
    compressor.calibrate([x[:1]])
    with torch.no_grad():
        expected = compressor.model.eval()(x)
        tsx.save(compressor.pack(), tmp_path / "file")
        loaded = tsx.load(build(), tmp_path / "file")
        torch.compiler.reset()
        compiled = torch.compile(loaded, fullgraph=True, backend="eager")
        for model in (compressor.model, loaded, copy.deepcopy(loaded), compiled):
            kernels_called.clear()
            assert_outputs_close(model(x), expected)
            assert kernels_called[-1] == kernel


@pytest.mark.parametrize("options", [{}, {"stride": (2, 3), "bias": False}, {"padding": "same"}])
@pytest.mark.parametrize("activations", [[], [{}], [{"static": True}]])
def test_a_pointwise_convolution_packs_as_a_linear_layer(kernels_called, activations, options):
    rules = [tsx.Prune("0", 0.9), tsx.Quantize("0", 4)]
    rules += [tsx.QuantizeActivations("0", **settings) for settings in activations]
    compressor = tsx.compress(nn.Sequential(nn.Conv2d(24, 20, 1, **options)), rules)
    x = torch.randn(2, 24, 5, 7)
    compressor.calibrate([x])
    inputs = (x, x.contiguous(memory_format=torch.channels_last), x[0], x[..., :1, :1].clone())
    with torch.no_grad():
        expected = [compressor.model.eval()(own) for own in inputs]
        packed = compressor.pack()
        kernels_called.clear()
        for own, output in zip(inputs, expected, strict=True):
            assert_outputs_close(packed(own), output)
            assert packed(own).is_contiguous() or not own.is_contiguous()
        assert activations or packed(inputs[1]).is_contiguous(memory_format=torch.channels_last)
    assert "slices_linear" in kernels_called and "slices_lookup" not in kernels_called
    assert "decoded" not in tsx.report(packed)["0"].note


@pytest.mark.parametrize("options", [{"padding": 1}, {"groups": 2}, {"groups": 4}])
def test_only_a_convolution_with_few_filters_in_a_group_is_decoded(options):
    model, x = nn.Sequential(nn.Conv2d(24, 20, 1, **options)), torch.randn(2, 24, 5, 7)
    compressor = tsx.compress(model, [tsx.Quantize("0", 4)])
    expected = model(x)
    assert_outputs_close(compressor.pack()(x), expected)
    assert ("decoded" in tsx.report(model)["0"].note) == (options == {"groups": 4})


def test_blocks_get_their_kernel_after_a_reload(tmp_path):
    model = nn.Sequential(nn.Linear(64, 64))
    tsx.compress(model, [tsx.Prune("0", 0.8, pattern="4x1"), tsx.Quantize("0", 4)]).pack()
    tsx.save(model, tmp_path / "file")
    loaded = tsx.load(nn.Sequential(nn.Linear(64, 64)), tmp_path / "file")
    assert tsx.report(loaded)["0"].kernel.endswith("blocks")
    assert torch.equal(loaded[0].weight, model[0].weight)


def test_a_tied_head_that_rounds_its_input_gets_an_integer_kernel(tmp_path):
    def build():
        model = nn.Sequential(nn.Embedding(64, 256), nn.Linear(256, 64, bias=False))
        model[1].weight = model[0].weight
        return model

    rules = [tsx.Prune("0", 0.9), tsx.Quantize("0", 8), tsx.QuantizeActivations("1")]
    tsx.save(packed := tsx.compress(build(), rules).pack(), tmp_path / "file")
    for model in (packed, tsx.load(build(), tmp_path / "file")):
        assert tsx.report(model)["0"].kernel.endswith("pairs")


def test_a_bias_that_is_not_a_parameter_is_never_dropped():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.zeros(8)
    prune.l1_unstructured(model[0], "bias", 0.25)
    with pytest.warns(UserWarning, match="its bias is a buffer, or computed by a hook"):
        compressor = tsx.compress(model, [tsx.Quantize(nn.Linear, 4)])
    prune.l1_unstructured(model[1], "bias", 0.25)
    assert torch.equal(model[1](x), model[1].bias) and model[1].bias.any()
    with pytest.raises(ValueError, match=r"1: cannot pack\(\), as its bias is a buffer"):
        compressor.pack()
    packed = tsx.PackedLinear.from_dense(nn.Linear(8, 8))
    prune.l1_unstructured(packed, "bias", 0.25)
    assert torch.equal(packed(x), packed.bias) and packed.bias.any()


def test_a_pointwise_convolution_names_the_channels_that_it_needs():
    packed = tsx.compress(nn.Sequential(nn.Conv2d(40, 8, 1)), [tsx.Quantize("0", 4)]).pack()
    with pytest.raises(RuntimeError, match="to have 40 channels, but got 3"):
        packed(torch.ones(2, 3, 8, 40))


@pytest.fixture
def op_calls(monkeypatch):
    """The calls of the `packed_linear` op from here on, which are those not on the fast path."""
    if extension.FAILURE is not None:
        pytest.skip(extension.FAILURE)
    monkeypatch.delenv("TORCHSPARSE_EXT_BACKEND", raising=False)
    calls, op = [], _packed_linear._op
    monkeypatch.setattr(_packed_linear, "_op", lambda *args: calls.append(args) or op(*args))
    return calls


def packed_layer(sparsity=0.9):
    return tsx.PackedLinear.from_dense(tsx.SparseLinear(64, 8, sparsity=sparsity))


@torch.no_grad()
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("profiler", "_is_profiler_enabled"),
        ("forward_ad", "_current_level"),
        ("_C", "_len_torch_dispatch_stack"),
        ("_C", "_are_functorch_transforms_active"),
        ("_C", "_is_tracing"),
        ("_C", "_is_any_autocast_enabled"),
    ],
)
def test_without_a_private_name_of_torch_the_op_runs(op_calls, monkeypatch, owner, name):
    layer, x = packed_layer(), torch.randn(3, 64)
    expected = layer(x)
    assert not op_calls
    others = {key: item for key, item in vars(getattr(modes, owner)).items() if key != name}
    monkeypatch.setattr(modes, owner, types.SimpleNamespace(**others))
    monkeypatch.setattr(modes, "_CAN_READ_MODES", modes._can_read_modes())
    assert torch.equal(layer(x), expected) and len(op_calls) == 1
    assert not fast_path.move_channels(torch.ones(2, 3, 4), to_last=True).is_contiguous()


@torch.no_grad()
@pytest.mark.parametrize("sparsity", [0.1, 0.9])
def test_the_fast_path_yields_to_the_environment_and_to_modes(op_calls, monkeypatch, sparsity):
    layer, x = packed_layer(sparsity), torch.randn(3, 64)
    expected = layer(x)
    assert not op_calls
    for context in (torch.autocast("cpu"), torch.overrides.BaseTorchFunctionMode()):
        with context:
            layer(x)
    assert len(op_calls) == 2
    monkeypatch.setenv("TORCHSPARSE_EXT_BACKEND", "reference")
    assert_outputs_close(layer(x), expected)
    monkeypatch.delenv("TORCHSPARSE_EXT_BACKEND")
    assert torch.equal(layer(x), expected) and len(op_calls) == 3


@pytest.mark.parametrize("count", [1, 64, 65])
def test_a_lookup_is_the_same_with_the_op_or_without(count):
    layer = tsx.PackedEmbedding.from_dense(tsx.SparseEmbedding(30, 16, bits=4))
    ids = torch.randint(30, (count, 2))[:, :1]
    assert torch.equal(layer(ids), layer.weight[ids])
    for wrong in (-1, 30):
        with pytest.raises(IndexError, match=f"index {wrong} is outside"):
            layer(ids.clone().fill_(wrong))
