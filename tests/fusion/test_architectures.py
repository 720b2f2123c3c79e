"""Every described architecture runs as one native call, and gives what its own `forward` gives."""

import pytest
import torch
import transformers

import torchsparse_ext as tsx
from tests.fusion.models import (
    BLOCKS,
    CONFIGS,
    DEPTH,
    SPARSE,
    TEXT_MODELS,
    check,
    inputs_for,
    native_calls,
    packed,
    plain,
    torch_encoder,
)
from torchsparse_ext.fusion import runs


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", CONFIGS)
def test_each_architecture(name, attention):
    model = packed(name, attn_implementation="eager" if name == "mpnet" else attention)
    check(model, **inputs_for(name))
    assert list(tsx.report(model).blocks.values()) == ["fused"] * DEPTH


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("pad_left", [False, True])
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_ragged_lengths_with_padded_positions_included(name, pad_left, attention):
    model = packed(name, attn_implementation="eager" if name == "mpnet" else attention)
    has_blind_queries = pad_left and name == "clip_text_model"  # causal, so left to the library
    inputs = inputs_for(name, (21, 1, 8, 20), pad_left)
    check(model, **inputs, calls=[] if has_blind_queries else [DEPTH])


@pytest.mark.parametrize("name", ["bert", "mpnet", "clip_text_model"])
@pytest.mark.parametrize("lengths", [(1,), (1, 1, 1), (2,), (650, 333)], ids=str)
def test_one_token_and_long_inputs(name, lengths):
    check(packed(name), **inputs_for(name, lengths))


@pytest.mark.parametrize("activation", ["relu", "gelu_new", "gelu_fast", "quick_gelu", "silu"])
def test_activations(activation):
    check(packed(hidden_act=activation), **inputs_for())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dinov2", {"use_swiglu_ffn": True}),
        ("dinov2", {"drop_path_rate": 0.1, "qkv_bias": False}),
        ("vit", {"head_dim": 7}),
        ("electra", {"embedding_size": 16}),
        ("bert", {"chunk_size_feed_forward": 1, "layer_norm_eps": 0.1}),
    ],
)
def test_options_of_the_config(name, options):
    check(packed(name, **options), **inputs_for(name))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_torchs_encoder_with_each_mask(norm_first, batch_first, bias):
    model = torch_encoder(
        norm_first=norm_first, batch_first=batch_first, bias=bias, activation="gelu"
    )
    x = torch.randn(3, 10, 48) if batch_first else torch.randn(10, 3, 48)
    padding = torch.arange(10) >= torch.tensor([[10], [4], [1]])
    causal = torch.ones(10, 10, dtype=torch.bool).triu(1)
    assert check(model, x).is_contiguous()
    check(model, x, src_key_padding_mask=padding)
    check(model, x, src_key_padding_mask=padding.flip(1))
    check(model, x, causal)
    check(model, x, causal, padding)
    check(model.layers[0], x, causal, padding, calls=[1])


def test_blocks_that_have_lost_heads_and_rows():
    model = plain()
    rules = [
        tsx.Prune(r"layer\.1\.attention\.output\.dense", 0.5, pattern="heads"),
        tsx.Quantize(BLOCKS, 4),
    ]
    tsx.compress(model, rules).pack()
    assert model.encoder.layer[1].attention.self.query.out_features == 24
    check(model, **inputs_for(lengths=(9, 4)), calls=[1, 1, 1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_narrow_dtype_is_at_least_as_exact_as_its_own_forward(dtype):
    rules = [tsx.Prune(r"\.dense", 0.8), tsx.Quantize(r"\.(query|output\.dense)", 4)]
    model, x = packed(rules=rules).encoder.to(dtype), torch.randn(2, 19, 48).to(dtype)
    with native_calls() as calls:
        fused = model(x).last_hidden_state
    with tsx.use_fusion(False):
        own, exact = model(x).last_hidden_state, model.float()(x.float()).last_hidden_state
    assert calls == [DEPTH] and fused.dtype is dtype
    assert (fused - exact).norm() <= (own - exact).norm()


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "electra", "mpnet"])
@pytest.mark.parametrize("pad_left", [False, True])
def test_a_classifier_does_not_compute_its_trailing_padding(monkeypatch, name, pad_left):
    model = tsx.compress(
        plain(name, transformers.AutoModelForSequenceClassification), SPARSE
    ).pack()
    outputs, run = [], runs.run_natively
    monkeypatch.setattr(runs, "run_natively", lambda *a: outputs.append(run(*a)) or outputs[-1])
    inputs = inputs_for(name, (20, 3), pad_left)
    check(model, **inputs)
    assert bool(outputs[-1][1, 3:].any()) == pad_left

    with torch.no_grad():
        last = model(**inputs, output_hidden_states=True).hidden_states[-1]
    assert type(last) is torch.Tensor and last.all()
