"""Stacked experts, subclasses, all convolutions and weight norm, on one GPU and on two."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers
from tests import models
from tests.gpu.machine import needs_cuda, needs_triton, needs_two_gpus
from tests.gpu.test_data_parallel import assert_trains_alike, output_of, parallel
from tests.gpu.test_graphs import captured
from tests.gpu.test_no_waiting import no_waiting
from tests.nn import test_subclasses
from tests.nn.test_experts import EXPERTS, first_experts, mixture
from tests.numerics import assert_outputs_close

pytestmark = [pytest.mark.gpu, needs_cuda, needs_triton, pytest.mark.usefixtures("quick_backend")]

LAYERS = {name: test_subclasses.LAYERS[name] for name in ("transposing", "scaled", "causal")}
LAYERS["conv3d"] = (lambda: nn.Conv3d(4, 8, 2), lambda: torch.randn(2, 4, 3, 3, 3))
LAYERS["weight norm"] = (lambda: weight_norm(nn.Conv1d(16, 8, 3)), lambda: torch.randn(2, 16, 5))
RULES = [tsx.Prune("", 0.5), tsx.Quantize("", 4, group_size=16)]
INT4 = [tsx.Quantize(EXPERTS, 4, group_size=16)]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_never_waits_and_computes_what_it_does_on_a_cpu(name):
    layer, x = LAYERS[name][0](), LAYERS[name][1]()
    rules = RULES + [tsx.QuantizeActivations("")] * (name == "transposing")
    expected = tsx.compress(copy.deepcopy(layer), rules).pack()(x)
    compressor, x = tsx.compress(layer.cuda(), rules), x.cuda()
    with no_waiting():
        layer(x).sum().backward()
    packed = compressor.pack()
    with torch.no_grad():
        assert_outputs_close(captured(lambda: packed(x))().cpu(), expected)


@needs_two_gpus
@pytest.mark.parametrize("name", [*LAYERS, "mixtral", "gpt_oss"])
def test_under_data_parallel(name):
    build, example = LAYERS.get(name) or (lambda: unsynchronized(name), models.tokens)
    rules, x = RULES if name in LAYERS else INT4, example()
    assert_trains_alike(build, lambda model: tsx.compress(model, rules), x)
    packed = tsx.compress(build().cuda(), rules).pack()
    with torch.no_grad():
        assert_outputs_close(output_of(parallel(packed), x), output_of(packed, x))


def unsynchronized(form):
    """With the one implementation of Transformers' that never waits on the mock either."""
    return mixture(form, experts_implementation="batched_mm", use_cache=False)


def routed(tokens):
    """The arguments of a module of four experts, where a fifth stands for none."""
    chosen = torch.rand(tokens, 5).topk(2).indices
    return [t.cuda() for t in (torch.randn(tokens, 32), chosen, torch.rand(tokens, 2))]


@pytest.mark.parametrize("form", ["mixtral", "gpt_oss"])
def test_experts_train_with_no_wait(form):
    model, (x, chosen, shares) = unsynchronized(form), routed(9)
    tsx.compress(model, [tsx.Prune(EXPERTS, 0.5), *INT4])
    on_the_cpu, experts = copy.deepcopy(first_experts(model)), first_experts(model.cuda())
    chosen = chosen % 4
    on_the_cpu(x.cpu(), chosen.cpu(), shares.cpu()).square().sum().backward()
    with no_waiting():
        experts(x, chosen, shares).square().sum().backward()
    assert_outputs_close(experts.down_proj.grad.cpu(), on_the_cpu.down_proj.grad)


@pytest.mark.parametrize(
    ("form", "rules"),
    [("gpt_oss", [tsx.Quantize(EXPERTS, 4)]), ("mixtral", [tsx.Prune(EXPERTS, 0.5)])],
)
@torch.no_grad()
def test_packed_experts_are_captured_for_few_tokens_and_right_for_many(form, rules):
    on_the_cpu = first_experts(tsx.compress(mixture(form), rules).pack())
    experts, few, many = copy.deepcopy(on_the_cpu).cuda(), routed(3), routed(9)
    few[1][0, 0] = 4
    with tsx.use_backend("triton"):
        found = captured(lambda: experts(*few))()
    assert_outputs_close(found.cpu(), on_the_cpu(*(t.cpu() for t in few)))
    assert_outputs_close(experts(*many).cpu(), on_the_cpu(*(t.cpu() for t in many)))


def test_experts_that_compute_something_else_are_refused_on_a_gpu_too():
    experts = first_experts(model := mixture().cuda())
    own = type(experts).forward

    def forward(self, x, chosen, shares):
        return own(self, x, chosen, shares) + 1

    experts.__class__ = type("Odd", (type(experts),), {"forward": forward})
    with pytest.raises(ValueError, match="computes more than a mixture"):
        tsx.compress(model, INT4)


@torch.no_grad()
def test_experts_stay_compressed_under_a_parametrization_such_as_loras():
    on_the_cpu = first_experts(tsx.compress(mixture(), INT4).model)
    experts, arguments = copy.deepcopy(on_the_cpu).cuda(), routed(2)
    nn.utils.parametrize.register_parametrization(experts, "down_proj", nn.Identity())
    assert_outputs_close(experts(*arguments).cpu(), on_the_cpu(*(t.cpu() for t in arguments)))


def test_few_tokens_still_pass_gradients_through_packed_experts():
    experts, (x, *routing) = first_experts(tsx.compress(mixture().cuda(), INT4).pack()), routed(2)
    experts(x.requires_grad_(), routing[0] % 4, routing[1]).sum().backward()
    assert x.grad.all()


@needs_two_gpus
def test_experts_are_calibrated_and_loaded_across_gpus(tmp_path):
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 0, "lm_head": 0}
    places["model.layers.0"], model, ids = 1, mixture(), models.tokens(batch=16).cuda()
    model.save_pretrained(tmp_path / "dense")
    load, outputs = type(model).from_pretrained, []
    for device_map in (0, places):
        model = load(tmp_path / "dense", device_map=device_map)
        compressor = tsx.compress(model, [tsx.Quantize(EXPERTS, 4, rounding="gptq")])
        compressor.calibrate([ids])
        outputs.append(compressor.pack()(ids).logits)
    model.save_pretrained(tmp_path / "packed")
    for device_map in ("auto", places):
        outputs.append((model := load(tmp_path / "packed", device_map=device_map))(ids).logits)
    assert first_experts(model).down_proj_layer.packed_weight.data.device.index == 1
    for output in outputs[1:]:
        assert_outputs_close(output.cpu(), outputs[0].cpu())
