"""torch's attention and encoder layers, which read their children's weights directly."""

import copy

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.models import logits
from tests.numerics import assert_outputs_close

RULES = [tsx.Prune(nn.MultiheadAttention, 0.75), tsx.Quantize("proj", 4)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 6, "vdim": 10, "add_bias_kv": True, "add_zero_attn": True},
    ],
)
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("masks", ["none", "bool", "float"])
def test_compressed_attention_equals_torch_on_the_effective_weight(options, batch, masks):
    ours = nn.MultiheadAttention(16, 4, **options)
    theirs = copy.deepcopy(ours)
    compressor = tsx.compress(ours, RULES)
    for name, layer in ours.named_children():
        key = "out_proj.weight" if name == "out_proj" else f"{name}_weight"
        theirs.get_parameter(key).data = layer.effective_weight().detach()
        assert (theirs.get_parameter(key) == 0).float().mean() >= 0.75

    def sequence(length, width):
        return torch.randn((*batch, length, width) if ours.batch_first else (length, *batch, width))

    inputs = (sequence(5, 16), sequence(7, ours.kdim), sequence(7, ours.vdim))
    keywords = {
        "none": {},
        "bool": {
            "attn_mask": torch.ones(5, 7).triu(1).bool(),
            "key_padding_mask": (torch.arange(7) > 3).expand(*batch, 7),
        },
        "float": {
            "attn_mask": torch.randn(4 * torch.Size(batch).numel(), 5, 7),
            "key_padding_mask": torch.randn(*batch, 7),
        },
    }[masks]
    for finish in (lambda: None, compressor.pack):
        finish()
        for more in ({}, {"need_weights": False}, {"average_attn_weights": False}):
            assert_outputs_close(
                ours(*inputs, **keywords, **more), theirs(*inputs, **keywords, **more)
            )


def test_attention_trains_its_masked_projection_for_more_than_one_step():
    attention, x = nn.MultiheadAttention(16, 4), torch.randn(5, 2, 16)
    optimizer, before = (
        torch.optim.SGD(attention.parameters(), 0.1),
        attention.out_proj.weight.clone(),
    )
    tsx.compress(attention, RULES).attach(optimizer)
    for _ in range(2):
        attention(x, x, x)[0].square().sum().backward()
        optimizer.step()
    assert torch.equal(attention.out_proj.weight != before, attention.out_proj.mask)


@pytest.mark.parametrize(
    "targets", ["linear2", "out_proj", "in_proj_weight", "self_attn$", r"layers\.1\.linear1"]
)
def test_the_encoder_gives_the_same_with_gradients_off(targets, tmp_path):
    model = models.Encoder().eval()
    compressor = tsx.compress(model, [tsx.Prune(targets, 0.75)])
    expected = logits(model)
    with torch.no_grad():
        assert_outputs_close(logits(model), expected)
        tsx.save(compressor.pack(), tmp_path / "m")
        assert_outputs_close(logits(model), expected)
        assert_outputs_close(logits(tsx.load(models.Encoder().eval(), tmp_path / "m")), expected)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_layer_swapped_in_by_hand_is_not_passed_over_either():
    model, real = models.Encoder().eval(), models.tokens() != 0
    block = model.encoder.layers[0]
    block.linear1 = tsx.SparseLinear.from_dense(block.linear1, sparsity=0.75)
    expected = logits(model)
    with torch.no_grad():
        assert_outputs_close(logits(model)[real], expected[real])


@pytest.mark.parametrize("options", [{}, {"kdim": 8, "vdim": 12}])
def test_input_projections_keep_their_keys_and_really_shrink(options, tmp_path):
    def build():
        return nn.MultiheadAttention(128, 4, **options)

    attention, dense = build(), build()
    parameters = dict(attention.named_parameters())
    compressor = tsx.compress(attention, RULES)
    assert dict(attention.named_parameters()) == parameters
    attention.load_state_dict(dense.state_dict())
    tsx.compress(dense, RULES)
    assert_outputs_close(attention.state_dict(), dense.state_dict())
    assert_outputs_close(models.reloaded(dense, build, tmp_path).state_dict(), dense.state_dict())

    plain = tsx.compress(copy.deepcopy(attention), RULES).finalize()
    assert type(plain) is nn.MultiheadAttention and list(plain.state_dict()) == list(parameters)
    loaded = models.reloaded(compressor.pack(), build, tmp_path)
    inputs = [torch.randn(5, width) for width in (128, loaded.kdim, loaded.vdim)]
    assert_outputs_close(loaded(*inputs), plain(*inputs))
    report = tsx.report(loaded)
    assert {row.state for row in report.layers} == {"packed"}
    assert report.dense_nbytes == tsx.report(plain).nbytes > 5 * report.nbytes


def test_an_output_projection_swapped_in_by_hand_is_pointed_out(tmp_path):
    attention = nn.MultiheadAttention(16, 4)
    attention.out_proj = tsx.SparseLinear.from_dense(attention.out_proj, sparsity=0.9)
    assert "without calling it" in tsx.report(attention)["out_proj"].note
    with pytest.raises(ValueError, match=r"out_proj: .*select it with a rule"):
        tsx.save(attention, tmp_path / "m")


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_compressing_one_layer_of_an_encoder_says_what_to_do():
    model = models.Encoder().eval()
    tsx.compress(model.encoder.layers[1], RULES)
    with torch.no_grad(), pytest.raises(RuntimeError, match="the whole TransformerEncoder"):
        logits(model)
