"""The layers on their own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.compat import helpers
from tests.model.test_resume import through_pickle
from tests.numerics import DTYPES, assert_identical, assert_outputs_close, assert_product_close


def test_the_constructor_is_that_of_linear():
    torch.manual_seed(0)
    dense = nn.Linear(20, 10, False, "cpu", torch.bfloat16)
    torch.manual_seed(0)
    layer, x = tsx.SparseLinear(20, 10, False, "cpu", torch.bfloat16), torch.randn(3, 20).bfloat16()
    assert isinstance(layer, nn.Linear) and layer.mask.all() and torch.equal(layer(x), dense(x))


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize(
    ("make", "x", "formula"),
    [
        (lambda **o: tsx.SparseLinear(24, 8, **o), torch.randn(5, 24), F.linear),
        (lambda **o: tsx.SparseConv1D(8, 24, **o), torch.randn(5, 24), lambda x, w, b: x @ w + b),
        (lambda **o: tsx.SparseConv2d(4, 6, 3, **o), torch.randn(2, 4, 5, 5), F.conv2d),
        (
            lambda **o: tsx.SparseEmbedding(9, 24, **o),
            torch.tensor([[1, 8], [1, 0]]),
            lambda x, w, _: F.embedding(x, w),
        ),
    ],
    ids=["linear", "conv1d", "conv2d", "embedding"],
)
def test_each_layer_computes_with_its_effective_weight(make, x, formula, bits):
    layer = make(sparsity=0.75, bits=bits, group_size=16)
    assert layer.mask.shape == layer.weight.shape and layer.mask.float().mean() == 0.25
    weight = layer.effective_weight().detach().requires_grad_()
    actual, expected = layer(x), formula(x, weight, getattr(layer, "bias", None))
    assert_outputs_close(actual, expected)
    (actual.square().sum() + expected.square().sum()).backward()
    assert_outputs_close(layer.weight.grad, weight.grad * layer.mask)


def test_an_embedding_keeps_its_padding_and_sparse_gradients():
    layer = tsx.SparseEmbedding(9, 8, padding_idx=0, sparse=True, sparsity=0.5, bits=4)
    layer(torch.tensor([0, 3])).sum().backward()
    assert layer.weight.grad.is_sparse and not layer.effective_weight()[0].any()
    assert layer.weight.grad.to_dense().nonzero()[:, 0].unique().tolist() == [3]


def test_sparsities_are_totals_and_masks_nest():
    layer, masks = tsx.SparseLinear(50, 20), []
    for sparsity in (0.3, 0.5, 0.8, 0.5):
        assert layer.prune_(sparsity) is layer
        assert models.pruned_count(layer) == round(1000 * sparsity)
        masks.append(layer.mask.clone())
    assert (masks[2] <= masks[1]).all() and (masks[1] <= masks[0]).all()
    assert torch.equal(masks[3], masks[1])


def test_from_dense_shares_the_parameters_and_leaves_the_source():
    dense = nn.Linear(16, 4)
    layer = tsx.SparseLinear.from_dense(dense, pattern="2:4", bits=4)
    assert type(dense) is nn.Linear and list(dense.state_dict()) == ["weight", "bias"]
    assert layer.weight is dense.weight and (layer.mask.view(-1, 4).sum(1) == 2).all()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_loading_a_linear_recomputes_the_mask(device):
    dense, layer = nn.Linear(50, 20), tsx.SparseLinear(50, 20, device=device, sparsity=0.7, bits=4)
    layer.load_state_dict(dense.state_dict(), assign=device == "meta")
    expected = tsx.SparseLinear.from_dense(dense, sparsity=0.7, bits=4)
    assert torch.equal(layer.effective_weight(), expected.effective_weight())


def test_loading_its_own_state_keeps_the_saved_mask():
    source, layer = tsx.SparseLinear(50, 20, sparsity=0.7), tsx.SparseLinear(50, 20)
    source.weight.data.normal_()
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer.mask, source.mask)


def test_reset_parameters_ranks_the_new_weights():
    layer = nn.utils.skip_init(tsx.SparseLinear, 50, 20, sparsity=0.7, bits=4)
    layer.reset_parameters()
    mask = tsx.ops.topk_mask(layer.weight, 300, absolute=True)
    assert torch.equal(
        layer.effective_weight(), tsx.ops.fake_quantize(layer.weight, 4, 128, mask=mask)
    )


@pytest.mark.parametrize("bits", [None, 4])
def test_all_zero_and_constant_rows_give_finite_results(bits):
    layer, x = tsx.SparseLinear(32, 4, bits=bits), torch.randn(3, 32, requires_grad=True)
    layer.weight.data[0], layer.weight.data[1] = 0, 0.25
    layer(x).sum().backward()
    packed = tsx.PackedLinear.from_dense(layer)
    assert x.grad.isfinite().all() and layer.weight.grad.isfinite().all()
    assert not packed.weight[0].any()
    assert_outputs_close(packed(x), layer(x))


@pytest.mark.parametrize(
    ("sparsity", "bits", "layout"),
    [(0.9, 4, "slices"), (0.9, None, "slices"), (0.3, 4, "panels"), (0.2, None, "plain")],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_packed_linear_picks_its_layout_and_goes_back(dtype, sparsity, bits, layout):
    layer = tsx.SparseLinear(70, 33, dtype=dtype, sparsity=sparsity, bits=bits)
    packed, x = tsx.PackedLinear.from_dense(layer), torch.randn(6, 70).to(dtype)
    assert tsx.report(packed)[""].kernel.endswith(layout)
    assert (packed.in_features, packed.out_features) == (70, 33)
    assert_product_close(packed(x), x, layer.effective_weight().T, layer.bias)
    dense = packed.to_dense()
    assert type(dense) is nn.Linear and list(dense.state_dict()) == ["weight", "bias"]
    assert_identical(dense.weight, layer.effective_weight())
    assert isinstance(layer, tsx.SparseLinear) and packed.bias is not layer.bias


def test_a_plain_layer_packs_with_whatever_zeros_it_has():
    embedding, ids = nn.Embedding(30, 40), torch.tensor([[29, 0]])
    embedding.weight.data *= torch.rand(30, 40) < 0.1
    packed = tsx.PackedEmbedding.from_dense(embedding)
    assert torch.equal(packed(ids), embedding(ids)) and torch.equal(
        packed.to_dense()(ids), packed(ids)
    )
    assert tsx.report(packed).nbytes < embedding.weight.nbytes / 3


@pytest.mark.parametrize("sparsity", [0.0, 0.9])
def test_a_packed_weight_is_read_only(sparsity):
    packed = tsx.PackedLinear.from_dense(tsx.SparseLinear(8, 4, sparsity=sparsity))
    before = packed.weight
    with pytest.raises(AttributeError, match="read-only"):
        packed.weight = nn.Parameter(torch.ones(4, 8))
    assert torch.equal(packed.weight, before)


@pytest.mark.parametrize("bits", [None, 4])
def test_a_packed_layer_changes_dtype(bits):
    packed = tsx.PackedLinear.from_dense(tsx.SparseLinear(40, 9, sparsity=0.8, bits=bits))
    expected, x = packed.weight.half(), torch.randn(2, 40).half()
    assert_identical(packed.half().weight, expected)
    assert_product_close(packed(x), x, expected.T, packed.bias)


def test_a_packed_state_dict_is_portable_and_adopted():
    source = tsx.PackedLinear.from_dense(
        tsx.SparseLinear(40, 9, sparsity=0.8, bits=3, group_size=8)
    )
    target = tsx.PackedLinear.from_dense(nn.Linear(40, 9))
    target.load_state_dict(through_pickle(source.state_dict()))
    assert torch.equal(target.weight, source.weight) and tsx.report(target) == tsx.report(source)
    with pytest.raises(RuntimeError, match="weight_description"):
        target.load_state_dict(nn.Linear(40, 9).state_dict())
    with pytest.raises(ValueError, match="saved weight is 9 x 40 and this layer's 9 x 41"):
        tsx.PackedLinear.from_dense(nn.Linear(41, 9)).load_state_dict(source.state_dict())


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (tsx.SparseConv2d(4, 6, 1, sparsity=0.5), torch.randn(2, 4, 3, 3)),
        (tsx.SparseEmbedding(6, 4, sparsity=0.5), torch.tensor([1])),
    ],
    ids=["conv2d", "embedding"],
)
def test_a_weight_that_outgrew_its_mask_is_pointed_out(layer, x):
    layer.weight = nn.Parameter(torch.cat([layer.weight, layer.weight]))
    with pytest.raises(RuntimeError, match=r"resize a model's layers before compress\(\)"):
        layer(x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_type_converts_a_training_model_as_to_does(dtype):
    model, x = models.mlp(), torch.randn(5, 48)
    rules = [
        tsx.Prune(nn.Linear, 0.5, criterion="movement"),
        tsx.Quantize(nn.Linear, 4),
        tsx.QuantizeActivations(nn.Linear, static=True),
    ]
    compressor = tsx.compress(model, rules)
    model(x)
    compressor.step()
    expected = copy.deepcopy(model.eval()).to(dtype)(x.to(dtype))
    assert_identical(model.type(dtype)(x.to(dtype)), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_steps_are_still_counted_saved_and_loaded_after_type(dtype, tmp_path):
    def start():
        return tsx.compress(
            nn.Sequential(nn.Linear(4, 4)), tsx.Prune("0", 0.5), total_steps=100_001
        )

    compressor, resumed = start(), start()
    for _ in range(259):
        compressor.step()
    tsx.save(compressor.model.type(dtype), tmp_path / "m")
    loaded = tsx.load(nn.Sequential(nn.Linear(4, 4)).to(dtype), tmp_path / "m")
    resumed.model.type(dtype).load_state_dict(loaded.type(dtype).state_dict())
    for run in (compressor, resumed):
        run.model.type(dtype)
        run.step()
        assert (run.steps, run.total_steps) == (260, 100_001)


@pytest.mark.parametrize("casts", [[torch.float32], [torch.bfloat16, torch.float32], [torch.half]])
def test_counts_loaded_in_place_outlast_type(casts):
    compressor = tsx.compress(nn.Sequential(nn.Linear(4, 4)), tsx.Prune("0", 0.5))
    state = compressor.model.state_dict()  # as torch.distributed.checkpoint fills it
    state["compression_step"].fill_(259)
    state["compression_total_steps"].fill_(100_001)
    for dtype in casts:
        compressor.model.type(dtype)
    assert (compressor.steps, compressor.total_steps) == (259, 100_001)


def test_a_count_written_after_type_is_the_one_that_holds():
    compressor = tsx.compress(nn.Sequential(nn.Linear(4, 4)), tsx.Prune("0", 0.5))
    compressor.model.type(torch.float32).compression_step.fill_(40)  # as DDP broadcasts it
    assert compressor.steps == 40


def test_a_packed_layer_refuses_an_integer_dtype_and_stays_whole():
    layer, x = tsx.PackedLinear.from_dense(nn.Linear(8, 4)), torch.randn(3, 8)
    expected = layer(x)
    with pytest.raises(TypeError, match=r"cannot be converted to int8.*load the model again"):
        layer.type(torch.int8)
    assert_identical(layer(x), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_type_leaves_row_factors_as_they_are(dtype):
    helpers.start(model := nn.Sequential(nn.Linear(16, 8)), helpers.config(helpers.weights(["0"])))
    packed, x = tsx.pack(model)[0], torch.randn(3, 16).to(dtype)
    assert packed.packed_weight.row_factors is not None
    expected = copy.deepcopy(packed).to(dtype)(x)
    assert_identical(packed.type(dtype)(x), expected)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tsx.SparseLinear(8, 4, sparsity=1.5), ValueError, "share of zeros"),
        (lambda: tsx.SparseLinear(6, 4, pattern="2:4"), ValueError, "divisible by 4, found 6"),
        (lambda: tsx.SparseLinear(8, 4, bits=16), ValueError, "from 1 to 8"),
        (lambda: tsx.SparseLinear(8, 4, pattern="2:4").prune_(0.9), ValueError, "cannot pass"),
        (lambda: tsx.SparseLinear.from_dense(nn.Conv2d(1, 1, 1)), TypeError, "found Conv2d"),
        (lambda: tsx.PackedLinear.from_dense(nn.Embedding(2, 2)), TypeError, "found Embedding"),
        (lambda: tsx.PackedLinear.from_dense(nn.Linear(2, 2).double()), ValueError, "float64"),
        (lambda: tsx.PackedLinear.from_dense(nn.Linear(2, 2)).type(torch.int8), TypeError, "int8"),
        (lambda: tsx.PackedLinear(8, 4), TypeError, "from_dense"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
