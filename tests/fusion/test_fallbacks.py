"""Each way out to a block's own `forward`, and each change to a block after it has run natively."""

import functools

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.bert import modeling_bert

import torchsparse_ext as tsx
from tests.fusion.models import (
    DEPTH,
    SPARSE,
    check,
    inputs_for,
    native_calls,
    packed,
    plain,
    torch_encoder,
)


@pytest.fixture
def model():
    """A model that has already run natively, so that a stale plan would show."""
    model = packed()
    check(model, **inputs_for())
    return model


def statuses(model):
    return list(tsx.report(model).blocks.values())


def test_gradients_flow_through_the_own_forward(model):
    with native_calls() as calls:
        model(**inputs_for()).last_hidden_state.square().sum().backward()
        assert model.encoder.layer[0].output.LayerNorm.weight.grad.any()
        x = torch.randn(1, 4, 48, requires_grad=True)
        model.requires_grad_(False)(inputs_embeds=x).last_hidden_state.square().sum().backward()
        assert x.grad.any() and not calls
        model(**inputs_for())  # nothing needs a gradient now
    assert calls == [DEPTH]


@pytest.mark.parametrize(
    "context",
    [
        lambda: tsx.use_fusion(False),
        lambda: tsx.use_backend("reference"),
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: FlopCounterMode(display=False),
    ],
    ids=["use_fusion", "reference", "autocast", "dispatch mode"],
)
def test_contexts_that_need_the_own_forward(model, context):
    with context():
        check(model, **inputs_for(), calls=[])
    check(model, **inputs_for())


def test_the_environment_turns_fusion_off_and_use_fusion_overrides_it(model, monkeypatch):
    monkeypatch.setenv("TORCHSPARSE_EXT_FUSION", "0")
    check(model, **inputs_for(), calls=[])
    assert statuses(model) == ["not fused: fusion is turned off"] * DEPTH
    with tsx.use_fusion(True):
        check(model, **inputs_for())
    monkeypatch.setenv("TORCHSPARSE_EXT_FUSION", "no")
    with pytest.raises(ValueError, match="TORCHSPARSE_EXT_FUSION: found 'no'; set it to 0"):
        model(**inputs_for())
    with pytest.raises((TypeError, ValueError), match="use_fusion"):
        tsx.use_fusion("off")


def test_the_profiler_sees_the_native_call(model):
    with torch.profiler.profile() as profile, torch.no_grad():
        model(**inputs_for())
    assert "torchsparse_ext::fused_blocks" in {event.name for event in profile.events()}


@torch.no_grad()
def test_compiling_and_exporting_trace_the_own_forward():
    model, x = torch_encoder(), torch.randn(2, 5, 48)
    expected = check(model, x)
    with native_calls() as calls:
        compiled = torch.compile(model, backend="eager", fullgraph=True)(x)
        exported = torch.export.export(model, (x,)).module()(x)
    assert not calls
    torch.testing.assert_close((compiled, exported), (expected, expected), rtol=1e-4, atol=1e-4)


def test_other_devices_and_float64(model):
    check(model.double(), **inputs_for(), calls=[])
    assert "float64" in statuses(model)[0]
    check(model.float(), **inputs_for())
    assert "on the CPU" in statuses(model.to("meta"))[0]


def test_training_mode_keeps_its_dropout(model):
    model.encoder.layer[1].output.dropout.train()
    with torch.no_grad(), native_calls() as calls:
        inputs = inputs_for()
        assert not torch.equal(model(**inputs)[0], model(**inputs)[0])
    assert calls == [1, 1, 1, 1] and "call eval()" in statuses(model)[1]
    check(model.eval(), **inputs_for())


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_inside_a_block_runs(model, register):
    def hook(module, args, output=None):
        return 2 * (args[0] if output is None else output)

    with getattr(model.encoder.layer[1].intermediate.dense, register)(hook):
        check(model, **inputs_for(), calls=[1, 1])
        assert statuses(model) == ["fused", "not fused: intermediate.dense has a hook", "fused"]
    check(model, **inputs_for())


def test_a_hook_on_all_modules_sees_only_the_users_calls():
    model, seen = packed(), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        check(model, **inputs_for(), calls=[])
        assert statuses(model)[0] == "not fused: there is a hook on all modules"
    assert set(seen) <= set(model.modules())
    check(model, **inputs_for())


def test_hooks_on_a_block_itself_get_plain_tensors_and_may_change_them(model):
    seen = []

    def before(module, args):
        seen.append(args[0])
        args[0].mul_(0.5)

    model.encoder.layer[0].register_forward_hook(lambda m, a, y: seen.append(y) or y + 1)
    model.encoder.layer[2].register_forward_pre_hook(before)
    check(model, **inputs_for(), calls=[1, 1, 1])
    assert all(type(tensor) is torch.Tensor and tensor.is_contiguous() for tensor in seen)


@pytest.mark.parametrize("name", ["bert", "mpnet", "vit", "dinov2"])
def test_hidden_states_and_attentions(name):
    model, inputs = packed(name, attn_implementation="eager"), inputs_for(name)
    states = check(model, **inputs, output_hidden_states=True, calls=[1] * DEPTH).hidden_states
    assert len(states) == DEPTH + 1 and all(type(state) is torch.Tensor for state in states)
    assert len(check(model, **inputs, output_attentions=True, calls=[]).attentions) == DEPTH
    check(model, **inputs)  # the hooks that those calls left behind are idle
    model.config.output_hidden_states = True
    assert len(check(model, **inputs, calls=[1] * DEPTH).hidden_states) == DEPTH + 1


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_masks_that_the_kernel_does_not_know(attention):
    model, inputs = packed(attn_implementation=attention), inputs_for(lengths=(6, 6))
    for row in ([1, 0, 1, 1, 0, 1], [0] * 6):
        inputs["attention_mask"][1] = torch.tensor(row)
        check(model, **inputs, calls=[])
    block, x = model.encoder.layer[0], torch.randn(2, 6, 48)
    by_head = torch.zeros(2, 4, 6, 6)
    by_head[:, 1, :, 0] = -torch.inf
    for mask in (torch.randn(2, 1, 6, 6), by_head, torch.full((6, 6), -torch.inf).tril(-1)):
        check(block, x, mask, calls=[])
    # Eager attention adds a boolean mask as ones and zeros.
    check(block, x, (torch.arange(6) < 4).expand(2, 1, 6, 6), calls=[1] * (attention == "sdpa"))


def test_a_cache_a_decoder_and_unknown_keywords(model):
    x = torch.randn(1, 3, 48)
    cache = transformers.DynamicCache()
    with native_calls() as calls, torch.no_grad():
        model.encoder.layer[0](x, past_key_values=cache)
    assert not calls and cache.get_seq_length() == 3
    check(model.encoder.layer[0], x, is_causal=True, calls=[1])
    check(model.encoder.layer[0], x, a_new_option=1, calls=[])
    assert statuses(packed(is_decoder=True)) == ["not fused: it is set up as a decoder"] * DEPTH


@torch.no_grad()
def test_a_wrong_call_fails_as_it_would_have(model):
    block = model.encoder.layer[0]
    with pytest.raises(ValueError, match="in_features = 48"):
        block(torch.randn(1, 3, 47))
    with pytest.raises(TypeError, match="multiple values"):
        block(torch.randn(1, 3, 48), hidden_states=None)


def test_an_adapter():
    config = peft.LoraConfig(
        target_modules=["query"], layers_to_transform=[0], init_lora_weights=False
    )
    partly = tsx.compress(plain(), tsx.Quantize(r"layer\.\d\.output\.dense", 4)).pack()
    check(partly, **inputs_for())
    check(peft.get_peft_model(partly, config).eval(), **inputs_for(), calls=[2])


class Clamped(nn.Module):
    """It changes nothing on a probe, and so only its class gives it away."""

    def forward(self, x):
        return x.clamp(-1e3, 1e3)


CHANGES = {
    "scale": (lambda b: setattr(b.attention.self, "scaling", 0.01), None),
    "epsilon": (lambda b: setattr(b.output.LayerNorm, "eps", 1.0), None),
    "write in place": (lambda b: b.output.dense.bias.data.add_(torch.randn(48)), None),
    "new data": (lambda b: setattr(b.output.dense.bias, "data", torch.randn(48)), None),
    "new layer": (lambda b: setattr(b.output, "dense", nn.Linear(100, 48).eval()), None),
    "new weights": (lambda b: b.load_state_dict(packed().encoder.layer[0].state_dict()), None),
    "known activation": (
        lambda b: setattr(b.intermediate, "intermediate_act_fn", nn.ReLU().eval()),
        None,
    ),
    "other activation": (
        lambda b: setattr(b.intermediate, "intermediate_act_fn", nn.ReLU6().eval()),
        "its activation is none of",
    ),
    "own module": (
        lambda b: setattr(b.output, "dropout", Clamped().eval()),
        "output.dropout is a Clamped",
    ),
    "extra module": (
        lambda b: setattr(b.output, "dropout", nn.Hardtanh(-1e3, 1e3).eval()),
        "output.dropout has no place",
    ),
    "other norm": (
        lambda b: setattr(b.output, "LayerNorm", nn.RMSNorm(48).eval()),
        "not a LayerNorm",
    ),
    "own method": (
        lambda b: setattr(b, "feed_forward_chunk", lambda x: x / 2),
        "method feed_forward_chunk replaced",
    ),
    "expanded bias": (
        lambda b: setattr(bias := b.output.dense.bias, "data", bias.data[:1].expand(48)),
        "contiguous",
    ),
    "strided bias": (
        lambda b: setattr(b.output.dense.bias, "data", torch.randn(96)[::2]),
        "contiguous",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_block_takes_effect(model, name):
    change, reason = CHANGES[name]
    change(model.encoder.layer[1])
    check(model, **inputs_for(), calls=[1, 1] if reason else [DEPTH])
    assert (reason or "fused") in statuses(model)[1]


def test_a_patched_class_is_noticed(model, monkeypatch):
    original = modeling_bert.BertOutput.forward
    patched = functools.wraps(original)(lambda *args: original(*args).clamp(-1e3, 1e3))
    monkeypatch.setattr(modeling_bert.BertOutput, "forward", patched)
    check(model, **inputs_for(), calls=[])


@pytest.mark.parametrize(
    "formula",
    [
        "self.LayerNorm(self.dense(x) + 1.01 * residual)",
        "self.LayerNorm(self.dense(x) - self.dense.bias + residual)",
        "self.LayerNorm(self.dense(x)) + residual",
    ],
)
def test_the_probe_catches_a_new_version_of_the_library(monkeypatch, formula):
    forward = eval(f"lambda self, x, residual: {formula}", vars(modeling_bert))
    monkeypatch.setattr(modeling_bert.BertOutput, "forward", forward)
    model = tsx.compress(
        transformers.BertModel(plain().config).eval(), SPARSE
    ).pack()  # zero biases
    check(model, **inputs_for(), calls=[])
    assert all("on a probe" in status for status in statuses(model))


def test_a_replaced_attention_function_is_noticed(model, monkeypatch):
    registry = modeling_bert.ALL_ATTENTION_FUNCTIONS
    original = registry["sdpa"]

    def windowed(module, query, key, value, mask, **options):
        near = (torch.arange(9)[:, None] - torch.arange(9)).abs() < 5
        return original(module, query, key, value, near, **options)

    monkeypatch.setitem(type(registry)._global_mapping, "sdpa", windowed)
    check(model, **inputs_for(), calls=[])
    assert "calls a replacement for sdpa attention" in statuses(model)[0]


def test_a_replaced_function_of_the_models_module_is_noticed(monkeypatch):
    model, original = packed(attn_implementation="eager"), modeling_bert.eager_attention_forward
    check(model, **inputs_for())
    monkeypatch.setattr(modeling_bert, "eager_attention_forward", lambda *a, **k: original(*a, **k))
    check(model, **inputs_for(), calls=[])


def test_keywords_that_reach_the_blocks_unused():
    inputs = inputs_for("distilbert")
    check(packed("distilbert"), **inputs, token_type_ids=torch.zeros_like(inputs["input_ids"]))


def test_fx_still_treats_torchs_block_as_a_leaf():
    model, x = nn.Sequential(torch_encoder().layers[0]), torch.randn(2, 5, 48)
    check(torch.fx.symbolic_trace(model), x, calls=[1])


def test_a_renamed_attribute_costs_only_speed(model):
    del model.encoder.layer[0].attention.self.is_causal
    check(model, **inputs_for(), calls=[2])
    assert "does not fit its description (AttributeError" in statuses(model)[0]


def test_a_parent_that_reads_between_blocks_gets_the_right_values(model, monkeypatch):
    def forward(self, x, attention_mask=None, **_):
        for block in self.layer:
            x = block(x, attention_mask)
            x *= 0.9
        return modeling_bert.BaseModelOutputWithPastAndCrossAttentions(x)

    monkeypatch.setattr(modeling_bert.BertEncoder, "forward", forward)
    check(model, **inputs_for(), calls=[1] * DEPTH)


def test_a_subclass_keeps_its_forward():
    class Halved(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return super()._ff_block(x) / 2

    model = tsx.compress(nn.Sequential(Halved(16, 2, 32).eval()), tsx.Quantize("linear", 4)).pack()
    check(model, torch.randn(3, 2, 16), calls=[])
    assert "0: not fused: Halved is a subclass of TransformerEncoderLayer" in str(tsx.report(model))
