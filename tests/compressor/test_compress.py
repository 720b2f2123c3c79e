"""Which layers `compress` takes, what it keeps of them, and what it refuses."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import torchsparse_ext as tsx
from tests import models
from tests.models import Snapshot, training_layers
from tests.numerics import assert_outputs_close
from torchsparse_ext import Prune, Quantize


@pytest.mark.parametrize(
    ("targets", "exclude", "expected"),
    [
        (r"^\d$", (), ["0", "3", "6"]),
        (nn.Conv2d, (), ["0", "3"]),
        ([nn.Linear, re.compile("3")], (), ["3", "6"]),
        (".*", [nn.Linear, "0"], ["3"]),
    ],
)
def test_targets_select_and_the_rest_stay_ordinary(targets, exclude, expected):
    model = models.convnet()
    before = {name: (type(m), set(vars(m))) for name, m in model.named_children()}
    rules = [Prune(targets, 0.5, exclude=exclude, schedule=tsx.Schedule(end=2))]
    compressor = tsx.compress(model, rules)
    compressor.step(), compressor.step()
    assert list(training_layers(model)) == expected
    for name, module in model.named_children():
        assert name in expected or (type(module), set(vars(module))) == before[name]


def test_layers_keep_their_identity_hooks_mode_and_frozenness():
    model, calls = models.mlp().eval(), []
    layer, weight, bias = model[0], model[0].weight.requires_grad_(False), model[0].bias
    layer.register_forward_hook(lambda *_: calls.append(1))
    compressor = tsx.compress(model, [Prune(nn.Linear, 0.5), Quantize(nn.Linear, 8)])
    assert model[0] is layer and isinstance(layer, tsx.SparseLinear)
    assert layer.weight is weight and layer.bias is bias and not weight.requires_grad
    assert not any(module.training for module in model.modules())
    assert {"0.weight", "0.bias"} < model.state_dict().keys()
    model(torch.randn(2, 48))
    compressor.pack()(torch.randn(2, 48))
    assert len(calls) == 2


def test_an_optimizer_built_earlier_still_trains_the_layers():
    model = models.mlp()
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model[0].weight.clone()
    tsx.compress(model, [Prune(nn.Linear, 0.5)]).attach(optimizer)
    model(torch.randn(4, 48)).square().sum().backward()
    optimizer.step()
    assert torch.equal(model[0].weight != before, model[0].mask)


def test_names_ignore_compile_and_parallel_wrappers(tmp_path):
    def build():
        return nn.Sequential(models.mlp(), nn.Linear(8, 2))

    def wrap(model):
        model[0] = torch.compile(model[0], backend="eager")
        return nn.DataParallel(model)

    wrapped = wrap(build())
    assert tsx.compress(wrapped, [Prune(r"^0\.2$", 0.5)]).pack() is wrapped
    assert tsx.report(wrapped)["0.2"].state == "packed"
    tsx.save(wrapped, tmp_path / "m")
    x = torch.randn(3, 48)
    for fresh in (build(), wrap(build())):
        assert torch.equal(tsx.load(fresh, tmp_path / "m")(x), wrapped(x))


def test_a_module_under_two_names_is_one_layer(tmp_path):
    def build():
        return nn.Sequential(*[nn.Linear(8, 8)] * 2)

    model, x = build(), torch.randn(3, 8)
    compressor = tsx.compress(model, [Prune("1", 0.5)])
    for finish in (lambda: model, compressor.pack):
        tsx.save(finish(), tmp_path / "m")
        assert torch.equal(tsx.load(build(), tmp_path / "m")(x), model(x))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (lambda: [Prune("attn", 0.5), Prune("mlpp", 0.5)], "'mlpp' matches no layer"),
        (lambda: [Prune(["attn", "mlpp"], 0.5)], "'mlpp' matches no layer"),
        (lambda: [Prune(nn.Conv2d, 0.5)], "Conv2d matches no layer"),
        (lambda: [Prune("ln_f", 0.5)], "matches no layer"),
        (lambda: [Prune("c_fc", 0.5, exclude="mlp")], "all are excluded"),
        (lambda: [Prune("*", 0.5)], "not a regular expression"),
        (lambda: [Prune(3, 0.5)], "regular expression or a module class"),
        (lambda: [Prune([], 0.5)], "targets is empty"),
        (lambda: [], "at least one rule"),
        (lambda: [Prune("mlp")], "needs a sparsity"),
        (lambda: [Prune("mlp", 1.0)], "not including 1"),
        (lambda: [Prune("mlp", -0.1)], "share of zeros"),
        (lambda: [Prune("mlp", float("nan"))], "share of zeros"),
        (lambda: [Prune("mlp", 0.9, pattern="2:4")], "cannot pass sparsity 0.5"),
        (lambda: [Prune("mlp", 0.3, pattern="2:4")], "has sparsity 0.5"),
        (lambda: [Prune("mlp", pattern="4:2")], "N must be less than M"),
        (lambda: [Prune("mlp", pattern="2:5")], r"h\.0\.mlp\.c_fc: .*divisible by 5, found 32"),
        (lambda: [Prune("wte", 0.5, pattern="4x1")], "wte: .*out_features divisible by 4"),
        (lambda: [Prune("mlp", 0.5, pattern="stripes")], "unknown pattern"),
        (lambda: [Prune("mlp", 0.5, scope="model")], "unknown scope"),
        (lambda: [Prune("mlp", 0.5, criterion="size")], "unknown criterion"),
        (lambda: [Prune("mlp", 0.5, schedule=10)], "must be a Schedule"),
        (lambda: [Prune("mlp", 0.5, schedule=tsx.Schedule(end=2, initial=0.7))], "is above"),
        (lambda: [Prune("c_fc", 0.99, scope="row")], "c_fc: sparsity 0.99 rounds to all"),
        (lambda: [Quantize("mlp", 9)], "from 1 to 8"),
        (lambda: [Quantize("mlp", 4.0)], "whole number"),
        (lambda: [Quantize("mlp", 4, group_size=0)], "group_size"),
        (lambda: [Quantize("mlp", 1, symmetric=False)], "asymmetric"),
        (lambda: [Quantize("mlp", 4, rounding="up")], "unknown rounding"),
        (lambda: [Quantize("mlp", 4, grid="nf4")], "unknown grid 'nf4'"),
        (lambda: [Quantize("mlp", 4, schedule=tsx.Schedule(end=2, initial=3))], "from 4 to 8"),
        (lambda: [Prune("mlp", 0.5), Prune("c_fc", 0.5)], "c_fc: selected by both"),
        (lambda: [Quantize("wte", 4), Quantize("lm_head", 8)], "lm_head: tied to transformer.wte"),
        (lambda: [Quantize(".*", 4, exclude="lm_head")], "select both or exclude both"),
    ],
)
def test_a_wrong_rule_is_named_and_leaves_the_model_untouched(rules, message):
    snapshot = Snapshot(models.gpt2())
    with pytest.raises(ValueError, match=message):
        tsx.compress(snapshot.model, rules())
    snapshot.assert_unchanged()
    tsx.compress(snapshot.model, [Prune("mlp", 0.5)])


def test_equal_rules_on_a_tie_do_not_conflict():
    model = models.gpt2()
    tsx.compress(model, [Quantize("wte", 4), Quantize("lm_head", 4)])
    assert model.lm_head.quantization is model.transformer.wte.quantization


def test_a_misspelt_exclude_is_pointed_out():
    with pytest.warns(UserWarning, match="exclude 'haed' matches no layer"):
        tsx.compress(models.mlp(), [Prune(nn.Linear, 0.5, exclude="haed")])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("action", ["compress", "step", "pack", "finalize"])
def test_non_finite_weights_are_named_and_change_nothing(action, bad):
    model, rules = models.mlp(), [Prune(nn.Linear, 0.5, schedule=tsx.Schedule(end=3))]
    call = (
        (lambda: tsx.compress(model, rules))
        if action == "compress"
        else getattr(tsx.compress(model, rules), action)
    )
    model[2].weight.data[3, 3] = bad
    snapshot = Snapshot(model)
    with pytest.raises(ValueError, match=r"^2: its weight holds NaN or infinity"):
        call()
    snapshot.assert_unchanged()


class Paired(nn.Linear):
    def forward(self, x):
        return super().forward(x), x


class SharesItsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.table = self.layer.weight


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Paired(4, 4), r"Paired.forward\(\) returns no single tensor"),
        (lambda: nn.ConvTranspose1d(4, 4, 1), "ConvTranspose1d is not a linear layer"),
        (lambda: nn.Linear(4, 4).double(), "float64"),
        (lambda: nn.Embedding(4, 4, max_norm=1), "max_norm"),
        (lambda: nn.LazyLinear(4), "not initialized"),
        (lambda: parametrizations.spectral_norm(nn.Linear(4, 4)), "parametrization"),
        (lambda: tsx.PackedLinear.from_dense(nn.Linear(4, 4)), "already packed"),
        (SharesItsWeight, "is not a linear layer"),
    ],
)
def test_a_layer_that_cannot_be_compressed_is_never_skipped_in_silence(make, reason):
    model = nn.Sequential(nn.Linear(4, 4), make())
    with pytest.raises(ValueError, match=f"no layer to compress: 1: .*{reason}"):
        tsx.compress(model, [Prune("^1", 0.5)])
    with pytest.warns(UserWarning, match=f"1 stays dense: .*{reason}"):
        tsx.compress(model, [Prune(".*", 0.5)])
    assert list(training_layers(model)) == ["0"]
    row = tsx.report(model)["1"]
    assert row.state == "packed" or re.search(reason, row.note)


@pytest.mark.parametrize("rule", [Prune("proj", 0.5), Quantize("proj", 2)])
def test_a_parent_that_computes_with_the_raw_weight_is_found_out(rule):
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = nn.Linear(8, 8)

        def forward(self, x):
            return x @ self.proj.weight.T

    model = Parent()
    compressor = tsx.compress(model, [rule])
    model(torch.randn(2, 8)).sum().backward()
    with pytest.warns(UserWarning, match="proj: another module computes with its raw weight"):
        compressor.step()
    assert "raw weight" in tsx.report(model)["proj"].note


def test_one_compressor_at_a_time_but_a_copy_is_free():
    model, rules = models.mlp(), [Prune(nn.Linear, 0.5)]
    compressor = tsx.compress(model, rules)
    for part in (model, model[0], nn.Sequential(model)):
        with pytest.raises(ValueError, match="already has a compressor"):
            tsx.compress(part, rules)
    packed = tsx.compress(copy.deepcopy(model), rules).pack()
    assert torch.equal(packed[0].weight, model[0].effective_weight())
    tsx.compress(compressor.finalize(), [Quantize(nn.Linear, 8)])
    with pytest.raises(RuntimeError, match=r"Cannot pack\(\) after finalize\(\)"):
        compressor.pack()


def test_one_shot_compression_works_under_inference_mode():
    model, x = models.mlp(), torch.randn(2, 48)
    with torch.inference_mode():
        compressor = tsx.compress(model, [Prune(nn.Linear, 0.8), Quantize(nn.Linear, 4)])
        expected = model[0].effective_weight()
        compressor.pack()
    assert torch.equal(model[0].weight, expected) and model(x).requires_grad


@pytest.mark.filterwarnings("error:.*raw weight")
def test_a_compiled_layer_with_a_penalty_on_its_weight_is_not_accused():
    torch.compiler.reset()
    model = models.mlp()
    compressor = tsx.compress(model, [Prune("0", 0.5)])
    output = torch.compile(model, backend="eager", fullgraph=True)(torch.randn(2, 48))
    (output.sum() + model[0].weight.square().sum()).backward()
    compressor.step()
    assert tsx.report(model)["0"].note is None


def test_a_class_of_container_stands_for_the_layers_inside():
    model = models.gpt2(n_layer=1)
    block = model.transformer.h[0]
    tsx.compress(model, [Prune(type(block), 0.5, exclude=type(block.attn))])
    assert list(training_layers(block)) == ["mlp.c_fc", "mlp.c_proj"]


@pytest.mark.parametrize("name", ["transformer.wte", "lm_head"])
def test_a_tie_that_is_only_half_compressed_is_refused_whole(name, tmp_path):
    model = models.gpt2()
    cls = tsx.SparseLinear if name == "lm_head" else tsx.SparseEmbedding
    model.set_submodule(name, cls.from_dense(model.get_submodule(name), sparsity=0.9))
    compressor, snapshot = tsx.compress(model, [Quantize("mlp", 8)]), Snapshot(model)
    for action in (compressor.pack, compressor.finalize, lambda: tsx.save(model, tmp_path / "m")):
        with pytest.raises(ValueError, match="tied to lm_head, which is not compressed with it"):
            action()
    snapshot.assert_unchanged()
    assert "not compressed with it" in tsx.report(model)[name].note


def test_a_model_packs_without_its_compressor():
    model, x = models.mlp(), torch.randn(2, 48)
    with pytest.raises(ValueError, match="no training layers"):
        tsx.pack(model)
    with pytest.raises(TypeError, match="found Compressor"):
        tsx.pack(tsx.compress(models.mlp(), Quantize("2", 4)))
    model[0] = tsx.SparseLinear.from_dense(model[0], sparsity=0.8)
    tsx.compress(model, [Quantize("2", 4, exclude=None)])
    with pytest.raises(ValueError, match=r"deepcopy\(model\)"):
        tsx.compress(model, [Quantize("2", 4)])
    expected = model(x)
    assert_outputs_close(tsx.pack(model)(x), expected)
    assert [row.state for row in tsx.report(model).layers] == ["packed"] * 2


def test_a_second_round_that_would_undo_the_first_is_pointed_out():
    with pytest.warns(UserWarning, match="pruned weights return"):
        rules = [Prune("", 0.95, schedule=tsx.Schedule(end=10))]
        tsx.compress(tsx.SparseLinear(32, 32, sparsity=0.9), rules)
    model = tsx.compress(models.mlp(), [Prune("0", 0.8)]).finalize()
    compressor = tsx.compress(model, [Quantize("0", 8)])
    model(torch.randn(2, 48)).sum().backward()
    with pytest.warns(UserWarning, match="0: 80% of its weights were zero"):
        compressor.step()


def test_a_schedule_that_outlasts_the_run_is_pointed_out_at_once():
    with pytest.warns(UserWarning, match="ends at step 1000, after the last of 10"):
        tsx.compress(
            models.mlp(), [Prune("0", 0.5, schedule=tsx.Schedule(end=1000))], total_steps=10
        )


def test_layers_replaced_or_resized_afterwards_are_pointed_out():
    model = models.mlp()
    compressor = tsx.compress(model, [Prune(nn.Linear, 0.5)])
    model[2].weight = nn.Parameter(torch.randn(9, 64))
    with pytest.raises(RuntimeError, match=r"resize a model's layers before compress\(\)"):
        model(torch.randn(2, 48))
    model[2] = nn.Linear(64, 3)
    with pytest.warns(UserWarning, match="2 was replaced after compress"):
        compressor.pack()
