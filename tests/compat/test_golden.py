"""Replays the recordings in golden/."""

import json
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.compat import helpers
from tests.numerics import assert_identical
from tests.numerics import assert_outputs_close as assert_close
from torchsparse_ext.compat import deepspeed as ds
from torchsparse_ext.compat import modelscope as ms

GOLDEN = Path(__file__).with_name("golden")
CASES = json.loads((GOLDEN / "cases.json").read_text())["cases"]
MODELS = {"mlp": helpers.MLP, "conv": helpers.ConvNet, "attn": helpers.Attention}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def cases(kind):
    chosen = [case for case in CASES if case["kind"] == kind]
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


def under(tensors, prefix):
    return {key[len(prefix) :]: t.clone() for key, t in tensors.items() if key.startswith(prefix)}


_load = cache(load_file)


def recorded(case):
    return under(_load(GOLDEN / case["file"]), f"{case['id']}/")


def build(description, state=None):
    options = dict(description)
    model = MODELS[options.pop("type")](**options)
    if state:
        model.load_state_dict(state)
    return model


def assert_gradient_is_identity(y, x):
    upstream = torch.randn_like(y)
    assert_identical(torch.autograd.grad(y, x, upstream)[0], upstream)


def test_every_kind_of_case_is_replayed():
    assert {f"test_{case['kind']}" for case in CASES} <= globals().keys()


@cases("quantizer")
def test_quantizer(case):
    t, bounds = recorded(case), [torch.tensor(end) for end in case.get("range", [])] or [None] * 2
    x = t["x"].requires_grad_()
    y = getattr(ds, case["quantizer"]).apply(x, case["bits"], *bounds, case["groups"])
    assert_close(y, t["y"])
    assert_gradient_is_identity(y, x)


@cases("static_range")
def test_static_range(case):
    t, quantizer = recorded(case), ds.QuantAct(quant_mode=case["quantization_type"])
    for call, training in enumerate(case["training"]):
        assert_close(quantizer.train(training)(t["x"][call], case["bits"]), t["y"][call])
        assert_close(quantizer.x_min_max, t["range"][call])


def binarize(function, scores, ratio):
    if function == "TopKBinarizer":
        return ds.TopKBinarizer.apply(scores, ratio, False)
    return ms.SparseBinarizer.apply(scores, ratio)


@cases("binarizer")
def test_binarizer(case):
    t = recorded(case)
    mask = binarize(case["function"], t["scores"].requires_grad_(), case["ratio"])
    assert_identical(mask, t["mask"].float())
    assert_gradient_is_identity(mask, t["scores"])


@cases("binarizer_counts")
def test_binarizer_counts(case):
    for size, ratio, kept, pruned in case["rows"]:
        assert binarize("TopKBinarizer", torch.randn(size), ratio).sum() == kept
        assert binarize("SparseBinarizer", torch.randn(size), ratio).sum() == size - pruned


@cases("cubic")
def test_cubic(case):
    names = "total_step frequency initial_warmup final_warmup initial_sparsity final_sparsity"
    options = {name: case[name] for name in names.split()}
    found = [ms.schedule_sparsity_ratio(step, **options) for step in range(len(case["sparsity"]))]
    assert found == pytest.approx(case["sparsity"], abs=1e-12)


@cases("moq")
def test_moq(case):
    t, ratio, weight = recorded(case), case["change_ratio"], nn.Parameter()
    weight.start_bits, weight.target_bits = case["start_bits"], case["target_bits"]
    weight.q_period = case["quantization_period"]
    quantizer = ds.Quantizer(
        case["groups"], bool(ratio), ratio, case["quantization_type"], "nearest"
    )

    layer = nn.Linear(*t["w"].shape[::-1])
    layer.weight.data = t["w"].clone()
    options = {"quantize_groups": case["groups"], "quantization_type": case["quantization_type"]}
    options["fp16_mixed_quantize"] = {"enabled": bool(ratio), "quantize_change_ratio": ratio or 0}
    widths = (weight.target_bits, weight.start_bits, weight.q_period)
    scheduler = helpers.start(layer, helpers.config(helpers.weights("*", *widths, **options)))

    for call in range(case["calls"]):
        weight.data = t["w"].clone()
        quantizer.quantize([[weight]], False, False, {})
        assert_close([weight.data, layer.effective_weight()], [t["y"][call]] * 2)
        assert (weight.start_bits, weight.q_period) == (case["bits"][call], case["period"][call])
        assert not ratio or quantizer.quantize_real_ratio == pytest.approx(case["blend"][call])
        scheduler.step()


@cases("pst_layer")
def test_pst_layer(case):
    t, linear = recorded(case), nn.Linear(case["in_features"], case["out_features"], case["bias"])
    linear.load_state_dict({key: t[key] for key in linear.state_dict()})
    names = ("weight_rank", "weight_beta", "mask_rank", "mask_alpha1", "mask_alpha2")
    layer = ms.SparseLinear(linear, **{name: case[name] for name in names})
    layer.cur_sparsity, grads = case["sparsity"], under(t, "grad.")
    for name in grads:
        getattr(layer, name).data.copy_(t[name])
    y = layer(t["x"].requires_grad_())
    (y * t["grad_out"]).sum().backward()
    assert_close([y, t["x"].grad], [t["y"], t["grad_x"]])
    assert_close({n: p.grad for n, p in layer.named_parameters() if p.requires_grad}, grads)
    layer.convert()
    assert_close(linear.weight, t["merged_weight"])


@cases("pst_training")
def test_pst_training(case, tmp_path):
    t = recorded(case)
    model = build(case["model"], under(t, "init."))
    hooks = [ms.OptimizerHook(**case["optimizer_hook"]), ms.SparsityHook("pst", case["config"])]
    trainer = helpers.Trainer(model, hooks, case["iters"], tmp_path, case["lr"])
    trainer.call("before_run")
    assert not model.load_state_dict(under(t, "factors."), strict=False).unexpected_keys
    for i, sparsity in enumerate(case["sparsity"]):
        assert_close(trainer.iterate(t["x"][i], t["target"][i]), t["loss"][i])
        assert model.fc1.cur_sparsity == pytest.approx(sparsity, abs=1e-12)
    trainer.call("after_run")
    assert_close(dict(model.state_dict()), under(t, "final."))
    assert_close(torch.load(tmp_path / "compress_model.pth")["state_dict"], under(t, "final."))


@cases("snip_momentum")
def test_snip_momentum(case):
    t = recorded(case)
    model = ds.init_compression(build(case["model"], under(t, "init.")).eval(), case["config"])
    optimizer = torch.optim.SGD(model.parameters(), case["lr"])
    optimizer.pruners = model.pruners
    ds.rewrite_optimizer_step(optimizer)
    x = torch.randn((2, 8) if case["model"]["type"] == "mlp" else (2, 2, 4, 4))
    for i in range(case["iters"]):
        model(x)
        masks = {name: t[f"mask.{name}"][i].float() for name in case["pruned_modules"]}
        torch.testing.assert_close(model.pruners[0].masks, masks, rtol=0, atol=0)
        for name in masks:
            model.get_submodule(name).weight.grad = t[f"grad.{name}"][i]
        optimizer.step()
    final = under(t, "final.")
    assert_close({key: model.state_dict()[key] for key in final}, final)


@cases("scheduler")
def test_scheduler(case):
    model = ds.init_compression(build(case["model"]), case["config"])
    config = ds.get_compression_config(case["config"])
    scheduler = ds.compression_scheduler(model, config)
    if case["step_zero_check"]:
        scheduler.step(step_zero_check=True)
    for row in case["rows"]:
        on = {
            technique: [
                n for n, m in model.named_modules() if getattr(m, f"{technique}_enabled", False)
            ]
            for technique in config
        }
        assert {technique: names for technique, names in on.items() if names} == row["on"]
        assert scheduler.training_steps == row["training_steps"]
        assert scheduler.weight_quantization_enabled == ("weight_quantization" in row["on"])
        scheduler.step()


@cases("e2e")
def test_e2e(case, tmp_path):
    t, config = recorded(case), case["config"]
    model, x = build(case["model"], under(t, "init.")), t["x"]
    teacher = build(case["teacher"], under(t, "teacher.")) if "teacher" in case else None
    assert ds.init_compression(model, config, teacher) is model
    for name, scores in under(t, "scores.").items():
        model.get_parameter(name).data.copy_(scores)
    scheduler = ds.compression_scheduler(model, ds.get_compression_config(config))
    for step in range(case["steps"] + 1):
        scheduler.step(step_zero_check=step == 0)
        if case.get("calibrate"):
            model.train()(t["x_train"][step])
        y = model.eval()(x.requires_grad_(x.is_floating_point()))
        assert_close(y, t["y"][step])
    (y * t["grad_out"]).sum().backward()
    assert_close({name: p.grad for name, p in model.named_parameters()}, under(t, "grad."))
    assert_close(x.grad, t.get("grad_x"))
    for name, bounds in under(t, "range.").items():
        assert_close(model.get_buffer(f"{name}.activation_quantizer.x_min_max"), bounds)

    assert ds.redundancy_clean(model, config) is model
    state = {k: v for k, v in model.state_dict().items() if not k.endswith("x_min_max")}
    assert_close(state, under(t, "clean."))
    assert_close(model(x), t["y_clean"])

    assert_close(models.reloaded(model, lambda: build(case["model"]), tmp_path)(x), t["y_clean"])
    if models.training_layers(model):
        loaded = models.reloaded(tsx.pack(model), lambda: build(case["model"]), tmp_path)
        assert_close(loaded(x), t["y_clean"])
        for name, layer in loaded.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv2d | tsx.PackedLinear | tsx.PackedEmbedding):
                assert torch.equal(layer.weight, state[f"{name}.weight"])
