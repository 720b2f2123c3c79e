"""Stacked experts, in each form that Transformers has."""

import copy
import pickle

import pytest
import torch
import transformers

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers
from tests import models
from torchsparse_ext.backends.native import extension

EXPERTS = r"\.experts$"
SIZES = {"vocab_size": models.VOCAB, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"num_experts_per_tok": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
FORMS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32},
    "olmoe": {"num_experts": 4},
    "gpt_oss": {"num_local_experts": 4},  # transposed, with biases and a gate of its own
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 48},  # transposed, unrouted
}
RULES = {
    "int4": [tsx.Quantize(EXPERTS, 4, group_size=16)],
    "sparse": [tsx.Prune(EXPERTS, 0.8)],
    "one stack": [tsx.Prune(r"experts\.down_proj$", pattern="2:4")],
    "int8 inputs": [
        tsx.Prune(EXPERTS, 0.8),
        tsx.Quantize(EXPERTS, 4),
        tsx.QuantizeActivations(EXPERTS, symmetric=False),
    ],
}


def mixture(form="mixtral", **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(form, **SIZES | FORMS[form] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if ".experts." in name:  # so that they decide the output
            parameter.data.normal_(std=0.2)
    return model


def gap(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def first_experts(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


@pytest.mark.filterwarnings("ignore:.*does not quantize its input")
@torch.no_grad()
@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("form", FORMS)
def test_every_stage_computes_what_the_library_does_with_those_weights(form, rules, tmp_path):
    model, tolerance = mixture(form), 0.03 if rules == "int8 inputs" else 1e-5
    keys, original = set(model.state_dict()), models.logits(model)
    compressor = tsx.compress(model, RULES[rules])
    assert keys <= set(model.state_dict())
    plain = copy.deepcopy(compressor).finalize()
    assert type(first_experts(plain)) is type(first_experts(mixture(form)))
    expected = models.logits(plain)
    trained = models.logits(model)
    assert gap(expected, original) > 0.05 and gap(trained, expected) < tolerance

    packed = models.logits(compressor.pack())
    assert gap(packed, trained) < 1e-5 and first_experts(model).down_proj is None
    model.save_pretrained(tmp_path)
    for again in (
        type(model).from_pretrained(tmp_path),
        tsx.load(mixture(form), tmp_path),
        pickle.loads(pickle.dumps(model)),
    ):
        assert torch.equal(models.logits(again), packed)
    with tsx.use_backend("reference"):
        assert gap(models.logits(model), expected) < tolerance
    torch.testing.assert_close(tsx.unpack(model).state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("criterion", ["magnitude", "snip_momentum"])
@pytest.mark.parametrize("form", ["mixtral", "gpt_oss"])
def test_experts_train_on_a_schedule_and_resume(form, criterion):
    schedule = tsx.Schedule(end=4, every=1)
    rules = [tsx.Prune(EXPERTS, 0.75, criterion=criterion, schedule=schedule), RULES["int4"][0]]
    model, optimizer = (model := mixture(form)), torch.optim.AdamW(model.parameters(), 1e-2)
    before = first_experts(model).down_proj.detach().clone()
    compressor = tsx.compress(model, rules)
    compressor.attach(optimizer)
    models.train(model, optimizer, range(5))
    assert not torch.equal(first_experts(model).down_proj, before)
    resumed = tsx.compress(mixture(form), rules).model
    resumed.load_state_dict(model.state_dict())
    assert torch.equal(models.logits(resumed), models.logits(model.eval()))
    assert {row.sparsity for row in tsx.report(compressor.pack()).layers} == {0, 0.75}


@pytest.mark.parametrize("form", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    ("plain", "fitted"),
    [
        (tsx.Prune(EXPERTS, 0.6), tsx.Prune(EXPERTS, 0.6, criterion="refit")),
        (
            tsx.Prune(EXPERTS, pattern="2:4"),
            tsx.Prune(EXPERTS, pattern="2:4", criterion="sparsegpt"),
        ),
        (tsx.Quantize(EXPERTS, 3), tsx.Quantize(EXPERTS, 3, rounding="gptq")),
    ],
)
@pytest.mark.filterwarnings("error")
def test_calibration_lowers_the_error_at_the_same_sparsity(form, plain, fitted):
    ids, errors, sparsities = models.tokens(batch=32), [], []
    for rule in (plain, fitted):
        model = mixture(form)
        expected, compressor = models.logits(model, ids), tsx.compress(model, rule)
        if compressor.needs_calibration:
            compressor.calibrate(ids.split(8))
        errors.append(gap(models.logits(compressor.pack(), ids), expected))
        sparsities.append(tsx.report(model).sparsity)
    assert errors[1] < 0.9 * errors[0] and sparsities[0] == sparsities[1]


def test_an_expert_that_saw_too_few_tokens_is_not_fitted_to_them():
    stacks = []
    for seed in range(2):
        model = mixture("gpt_oss")
        model.model.layers[0].mlp.router.bias.data[2] = -1e4
        compressor = tsx.compress(model, tsx.Quantize(EXPERTS, 3, rounding="gptq"))
        with pytest.warns(UserWarning, match="expert 2.*too few tokens were routed to it"):
            compressor.calibrate(models.tokens(seed, batch=32).split(8))
        stacks.append(first_experts(compressor.finalize()).down_proj)
    assert list(map(torch.equal, *stacks)) == [False, False, True, False]
    assert len(stacks[0][2, :, 0].unique()) <= 8


@pytest.mark.skipif(bool(extension.FAILURE), reason="needs the extension")
@pytest.mark.parametrize("rules", ["int4", "sparse", "int8 inputs"])
@pytest.mark.parametrize("counts", [[1, 0, 0, 1], [0, 0, 0, 0], [70, 3, 0, 17]])
def test_the_kernel_agrees_with_the_reference_on_any_number_of_threads(rules, counts, set_threads):
    model = tsx.compress(mixture(intermediate_size=100), RULES[rules]).pack()
    stack, x = first_experts(model).gate_up_proj_layer, torch.randn(sum(counts), 32)
    with torch.no_grad(), tsx.use_backend("reference"):
        expected = stack(x, counts)
    for threads in (1, 3):
        set_threads(threads)
        with torch.no_grad(), tsx.use_backend("native"):
            torch.testing.assert_close(stack(x, counts), expected, atol=1e-4, rtol=1e-4)


def test_experts_that_compute_something_else_stay_dense():
    model = mixture()
    own = type(experts := first_experts(model))

    def doubled(self, x, chosen, shares):
        return 2 * own.forward(self, x, chosen, shares)

    experts.__class__ = type("Doubled", (own,), {"forward": doubled})
    with pytest.warns(UserWarning, match=r"Doubled\.forward\(\) computes more than a mixture"):
        tsx.compress(model, tsx.Quantize([EXPERTS, "q_proj"], 4)).pack()
    assert "computes more" in tsx.report(model)["model.layers.0.mlp.experts.down_proj_layer"].note


def test_a_clamp_that_small_tokens_do_not_reach_is_noticed():
    model = mixture()
    own = type(experts := first_experts(model))

    def clamped(self, x, chosen, shares):
        return own.forward(self, x, chosen, shares).clamp(-100, 100)

    experts.__class__ = type("Clamped", (own,), {"forward": clamped})
    with pytest.warns(UserWarning, match=r"Clamped\.forward\(\) computes more than a mixture"):
        tsx.compress(model, tsx.Quantize([EXPERTS, "q_proj"], 4))


def test_stacks_with_experts_that_pass_tokens_on_stay_dense():
    longcat = pytest.importorskip("transformers.models.longcat_flash.modeling_longcat_flash")
    sizes = {"hidden_size": 32, "expert_ffn_hidden_size": 16, "n_routed_experts": 2}
    config = transformers.LongcatFlashConfig(**sizes, zero_expert_num=2)
    model = torch.nn.ModuleList([torch.nn.Linear(32, 32), longcat.LongcatFlashExperts(config)])
    with pytest.warns(UserWarning, match="different numbers of experts"):
        tsx.compress(model, tsx.Quantize("", 8)).pack()
    assert type(model[1]) is longcat.LongcatFlashExperts


def test_packed_experts_export_and_pass_gradients_to_their_input():
    model = tsx.compress(mixture(), RULES["int4"]).pack()
    plain, x = tsx.unpack(copy.deepcopy(model)), torch.randn(1, 5, 32, requires_grad=True)
    ours, theirs = (m.model.layers[0].mlp for m in (model, plain))
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (ours, theirs)))
    program = torch.export.export(ours, (x.detach(),))
    torch.testing.assert_close(program.module()(x.detach()), theirs(x))


@pytest.mark.parametrize("form", ["mixtral", "gpt_oss"])
def test_a_report_times_the_stacks(form):
    report = tsx.report(tsx.compress(mixture(form), RULES["int4"]).pack(), models.tokens())
    assert report["model.layers.0.mlp.experts.down_proj_layer"].dense_latency_us > 0


def test_a_global_ranking_weighs_experts_by_their_effect_and_not_their_scale():
    sparsities = []
    for scale in (1, 64):  # the same function, with the down projection's inputs made smaller
        experts = first_experts(model := mixture())
        experts.gate_up_proj.data.chunk(2, 1)[1].div_(scale)
        experts.down_proj.data.mul_(scale / 16)
        rule = tsx.Prune(["down_proj$", "self_attn"], 0.5, criterion="wanda", scope="global")
        compressor = tsx.compress(model, rule)
        compressor.calibrate(models.tokens(batch=32).split(8))
        sparsities.append(tsx.report(model)["model.layers.0.self_attn.o_proj"].sparsity)
    assert sparsities[1] == pytest.approx(sparsities[0], abs=0.01) and 0 < sparsities[1] < 0.9


@torch.no_grad()
def test_experts_take_their_arguments_by_name_in_any_order():
    experts = first_experts(tsx.compress(mixture(), RULES["int4"]).pack())
    x, chosen, shares = torch.randn(3, 32), torch.tensor([[0, 3]] * 3), torch.rand(3, 2)
    found = experts(top_k_weights=shares, top_k_index=chosen, hidden_states=x)
    assert torch.equal(found, experts(x, chosen, shares))


@pytest.mark.filterwarnings("ignore:.*(stays dense|too little data)")
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("jetmoe", {"num_local_experts": 4, "kv_channels": 8, "num_attention_heads": 4}),
        ("aria_text", {"moe_num_experts": 4, "moe_topk": 2}),
    ],
)
def test_experts_that_are_a_layer_of_their_own_are_calibrated_and_packed(form, options, tmp_path):
    sizes = {name: size for name, size in SIZES.items() if name != "head_dim"} | options
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(form, **sizes)
    )
    for parameter in (p for p in model.eval().parameters() if p.dim() == 3):
        parameter.data.normal_(std=0.2)
    compressor = tsx.compress(model, tsx.Prune(r"(put_linear|fc\d)$", 0.5, criterion="sparsegpt"))
    compressor.calibrate(models.tokens(batch=32).split(8))
    with torch.no_grad():
        expected = models.logits(copy.deepcopy(compressor).finalize())
        assert gap(models.logits(model), expected) < 1e-5
        packed = models.logits(compressor.pack())
        assert gap(packed, expected) < 1e-5
        assert all(parameter.dim() < 3 for parameter in model.parameters())
        model.save_pretrained(tmp_path)
        for again in (type(model).from_pretrained(tmp_path), pickle.loads(pickle.dumps(model))):
            assert torch.equal(models.logits(again), packed)
