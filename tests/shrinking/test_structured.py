"""Rows, heads and channels: their dependents, shrinking, and the cuts that are refused."""

import copy
import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.model.test_resume import resumed_from_a_file, through_pickle
from tests.models import Snapshot, logits, reloaded, training_layers
from tests.numerics import assert_outputs_close
from torchsparse_ext import Channels, Heads, Prune, Rows

pytestmark = pytest.mark.filterwarnings("error:.*(not reached|raw weight|stays dense)")

# The first layer of the feed-forward block, and the attention's output projection.
BLOCKS = {
    "bert": (models.bert, "intermediate", "attention.output"),
    "gpt2": (models.gpt2, "c_fc", "attn.c_proj"),
    "llama": (models.llama, "gate_proj", "o_proj"),
    "encoder": (models.Encoder, "linear1", "out_proj"),
}
every_block = pytest.mark.parametrize(("build", "rows", "heads"), BLOCKS.values(), ids=BLOCKS)


def halves(rows, heads, **options):
    return [
        Prune(rows, 0.5, pattern=Rows(), **options),
        Prune(heads, 0.5, pattern=Heads(), **options),
    ]


def sizes(model):
    """Every whole-number attribute of every module."""
    modules = model.named_modules()
    return {(n, k): v for n, m in modules for k, v in vars(m).items() if type(v) is int}


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@every_block
@pytest.mark.parametrize("shrink", [False, True])
def test_finalizing_changes_no_output_and_reloads(build, rows, heads, shrink, tmp_path):
    model = build().eval()
    dense, compressor = logits(model), tsx.compress(model, halves(rows, heads))
    expected = logits(model)
    assert (expected - dense).abs().max() > 1e-3
    compressor.finalize(shrink=shrink)
    loaded = reloaded(model, build, tmp_path)
    assert not training_layers(model) and (count(model) < count(build())) == shrink
    assert all(parameter.is_contiguous() for parameter in model.parameters())
    with torch.no_grad():
        real = models.tokens() != 0  # the fused path of a plain encoder leaves padding out
        assert_outputs_close(logits(model)[real], expected[real])
        assert torch.equal(logits(loaded), logits(model)) and sizes(loaded) == sizes(model)


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (
            "bert",
            {"num_attention_heads": 1, "all_head_size": 16, "out_features": 36, "in_features": 36},
        ),
        ("gpt2", {"num_heads": 1, "split_size": 16, "nf": 48, "nx": 16}),
        ("llama", {"intermediate_size": 24, "out_features": 24, "in_features": 16}),
        ("encoder", {"num_heads": 1, "out_features": 36, "in_features": 16}),
    ],
)
def test_size_attributes_follow(block, expected):
    build, rows, heads = BLOCKS[block]
    before, model = sizes(build()), tsx.compress(build(), halves(rows, heads)).pack()
    changed = {(key[1], size) for key, size in sizes(model).items() if size != before.get(key)}
    assert set(expected.items()) <= changed
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            assert layer.weight.shape == (layer.out_features, layer.in_features)


@pytest.mark.parametrize(
    ("block", "criterion"),
    [("bert", "magnitude"), ("gpt2", "movement"), ("llama", "pst"), ("encoder", "snip_momentum")],
)
def test_a_quantized_run_resumes_and_packs_what_it_trained(block, criterion, tmp_path):
    (build, rows, heads), layers = BLOCKS[block], r"\.(layers?|h)\."
    rules = halves(rows, heads, criterion=criterion, scope="global", schedule=tsx.Schedule(end=3))
    rules += [Prune(layers, 0.3), tsx.Quantize(layers, 4, group_size=12)]
    compressor = resumed_from_a_file(build, rules, 2, tmp_path)
    model = compressor.model
    plain = tsx.compress(through_pickle(model, weights_only=False), rules).finalize(shrink=True)
    expected = logits(model.eval())
    loaded = reloaded(compressor.pack(), build, tmp_path)
    assert_outputs_close(logits(loaded), expected)
    for name, layer in loaded.named_modules():
        if isinstance(layer, tsx.PackedLinear):
            own = plain.get_parameter(name + ("_weight" if "in_proj" in name else ".weight"))
            assert torch.equal(layer.weight, own) and tsx.report(layer)[""].bits == 4


@pytest.mark.parametrize("static", [False, True])
def test_what_is_pruned_stays_out_of_the_ranges_of_activations(static):
    model = models.gpt2().eval()
    rules = [*halves("c_fc", "attn.c_proj"), tsx.QuantizeActivations("c_proj", 4, static=static)]
    compressor = tsx.compress(model, rules)
    if static:
        compressor.calibrate([models.tokens()])
    expected = logits(model)
    assert_outputs_close(logits(compressor.pack()), expected)


@pytest.mark.parametrize("block", ["gpt2", "llama"])
def test_a_shrunk_language_model_generates_the_same_text(block):
    build, rows, heads = BLOCKS[block]
    model, prompt = build(initializer_range=0.5).eval(), models.tokens()[1:, :3]
    compressor = tsx.compress(model, halves(rows, heads, scope="global"))
    expected = model.generate(prompt, max_new_tokens=5, do_sample=False)
    assert torch.equal(
        compressor.pack().generate(prompt, max_new_tokens=5, do_sample=False), expected
    )


def test_grouped_heads_go_a_whole_group_at_a_time():
    model = models.llama(num_key_value_heads=2).eval()
    compressor = tsx.compress(model, [Prune("o_proj", 0.5, pattern=Heads(count=2))])
    expected, attention = logits(model), model.model.layers[0].self_attn
    assert_outputs_close(logits(compressor.pack()), expected)
    assert (attention.q_proj.out_features, attention.k_proj.out_features) == (16, 8)


def test_the_weakest_rows_go_whatever_follows_them(tmp_path):
    def build():
        return models.with_trained_norms(
            nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Sigmoid(), nn.Linear(8, 3))
        )

    model, x = build().eval(), torch.randn(4, 6)
    kept = model[0].weight.abs().sum(1).topk(3).indices.sort().values
    weight, compressor = (
        model[0].weight[kept],
        tsx.compress(model, [Prune("0", 0.6, pattern="rows")]),
    )
    assert model[0].mask.any(1).nonzero()[:, 0].tolist() == kept.tolist()
    assert tsx.report(model)["0"].pattern == "rows" and tsx.report(model)["3"].sparsity == 5 / 8
    expected = model(x)
    assert_outputs_close(tsx.PackedLinear.from_dense(model[0])(x), model[0](x))
    assert_outputs_close(reloaded(compressor.pack(), build, tmp_path)(x), expected)
    assert torch.equal(model[0].weight, weight) and model[1].num_features == 3
    assert tsx.report(model)["0"].note == "shrunk: out_features 8 to 3"


def test_a_layer_keeps_one_row_under_global_scope():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    model[1].weight.data *= 1e-3
    tsx.compress(model, [Prune("0|1", 0.75, pattern=Rows(), scope="global")]).pack()
    assert [layer.out_features for layer in model] == [3, 1, 2]


def test_a_pruned_row_can_earn_its_way_back():
    model = models.mlp()
    tsx.compress(model, [Prune("0", 0.5, pattern=Rows(), criterion="movement")])
    model(torch.randn(4, 48)).square().sum().backward()
    assert model[0].output_pruning.scores.grad.all()
    assert not model[0].weight.grad[~model[0].mask].any()


def test_a_resnet_loses_its_inner_channels(tmp_path):
    model, x = models.resnet().eval(), torch.randn(2, 3, 16, 16)
    compressor = tsx.compress(model, [Prune(r"layer\.[01]\.convolution", 0.5, pattern=Channels())])
    expected = model(x).logits
    loaded = reloaded(compressor.pack(), models.resnet, tmp_path)
    assert_outputs_close(loaded(x).logits, expected)
    middle = loaded.resnet.encoder.stages[0].layers[0].layer[1]
    assert type(middle.convolution) is nn.Conv2d and middle.convolution.weight.shape == (4, 4, 3, 3)
    assert (middle.convolution.in_channels, middle.normalization.num_features) == (4, 4)


def test_channels_pass_through_depthwise_filters_pooling_and_flattening(tmp_path):
    def build():
        layers = [nn.Conv2d(3, 8, 1), nn.PReLU(8), nn.Conv2d(8, 8, 3, groups=8)]
        layers += [nn.BatchNorm2d(8, affine=False), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 2)]
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    model, x = build().eval(), torch.randn(2, 3, 6, 6)
    rules = [Prune("0", 0.5, pattern=Channels()), tsx.Quantize("2|6", 4, group_size=6)]
    compressor = tsx.compress(model, rules)
    expected = model(x)
    assert_outputs_close(reloaded(compressor.pack(), build, tmp_path)(x), expected)
    assert (model[2].groups, model[6].in_features) == (4, 16)


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.mix = nn.Linear(12, 36), nn.Linear(12, 12)
        self.wide, self.narrow = nn.Linear(12, 20), nn.Linear(20, 12)
        self.num_heads = 4

    def forward(self, x):
        q, k, v = self.qkv(x).view(len(x), 3, self.num_heads, 3).permute(1, 2, 0, 3)
        x = self.mix(((q @ k.mT).softmax(-1) @ v).transpose(0, 1).flatten(1))
        return self.narrow(self.wide(x).sigmoid())


def test_dependents_can_be_named_and_a_fused_qkv_is_understood(tmp_path):
    def build():
        return nn.Sequential(Untraceable(), Untraceable())

    model, x = build(), torch.randn(5, 12)
    rules = [Prune("wide", 0.5, pattern=Rows("narrow")), Prune("mix", 0.25, pattern=Heads("qkv"))]
    compressor = tsx.compress(model, rules)
    expected = model(x)
    assert_outputs_close(reloaded(compressor.pack(), build, tmp_path)(x), expected)
    assert (model[1].num_heads, model[1].qkv.out_features, model[1].narrow.in_features) == (
        3,
        27,
        10,
    )


def test_without_dependents_units_are_masked_and_stay():
    model, x = models.mlp(), torch.randn(4, 48)
    compressor = tsx.compress(model, [Prune("2", 0.5, pattern=Rows([])), tsx.Quantize("2", 4)])
    expected = model(x)
    assert (expected == 0).all(0).sum() == 4
    assert_outputs_close(compressor.pack()(x), expected)


def test_shrinking_through_a_pattern_does_not_claim_to_keep_it():
    model = models.mlp()
    tsx.compress(model, [Prune("0", 0.5, pattern=Rows()), Prune(nn.Linear, pattern="2:4")]).pack()
    assert [layer.pattern for layer in tsx.report(model).layers] == ["2:4", "unstructured"]


def test_a_model_can_be_shrunk_twice(tmp_path):
    model, x = models.mlp(), torch.randn(4, 48)
    for _ in range(2):
        tsx.compress(model, [Prune("0", 0.5, pattern=Rows())]).finalize(shrink=True)
    for build in (models.mlp, lambda: models.mlp(hidden=16)):
        assert torch.equal(reloaded(model, build, tmp_path)(x), model(x))


def rows_of(target, *dependents, sparsity=0.5):
    return [Prune(target, sparsity, pattern=Rows(*dependents))]


def read_twice():
    shared = nn.Linear(8, 8)
    return nn.Sequential(nn.Linear(4, 8), shared, nn.ReLU(), shared)


def normed():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))


@pytest.mark.parametrize(
    ("build", "rules", "message"),
    [
        (models.bert, rows_of(r"0\.output"), r"layer\.0\.output\.dense: .*residual"),
        (models.bert, rows_of("attention.output"), r"attention\.output\.dense: .*residual"),
        (models.gpt2, rows_of("mlp.c_proj"), r"h\.0\.mlp\.c_proj: .*residual"),
        (models.llama, rows_of("0.mlp.down", "1.mlp.up"), "down_proj: .*residual"),
        (models.bert, rows_of("query"), r"query: .*use Heads\(\)"),
        (models.llama, rows_of("gate_proj|up_proj"), "up_proj: .*already cut along with"),
        (models.llama, rows_of("gate_proj", "down_proj"), "up_proj depends on it too"),
        (models.llama, rows_of("gate_proj", "lm_head"), "matches 1 modules for 2 layers"),
        (models.gpt2, rows_of("wte"), "needs a linear layer"),
        (models.mlp, rows_of("2"), "2: its outputs are the model's"),
        (models.mlp, rows_of("0", sparsity=0.995), "0: sparsity 0.995 rounds to all"),
        (read_twice, rows_of("0"), "0: 1 reads it, and other inputs too"),
        (normed, rows_of("0"), "0: 1 mixes its outputs"),
        (Untraceable, rows_of("wide"), "wide: .*cannot be traced; name them"),
        (Untraceable, rows_of("wide", "mix"), "20 outputs, but its dependent mix has 12"),
        (Untraceable, [Prune("mix", 0.5, pattern=Heads())], "not the output projection"),
        (models.bert, [Prune("attention.output", 0.5, pattern=Heads(count=4))], "2 heads do not"),
        (models.bert, [Prune("attention.output", 0.5, pattern=Heads("query"))], "key depends"),
        (models.convnet, rows_of("0"), r"use Channels\(\)"),
        (models.convnet, [Prune("0", 0.5, pattern=Channels())], "3 is a grouped convolution"),
        (models.convnet, [Prune("3", 0.5, pattern=Channels())], "3: its channels are grouped"),
        (
            models.resnet,
            [Prune(r"layer\.2\.convolution", 0.5, pattern=Channels())],
            r"layer\.2\.convolution: .*residual sum in add\(\) of .*layers\.0",
        ),
        (
            lambda: models.llama(num_key_value_heads=2),
            [Prune("o_proj", 0.5, pattern=Heads())],
            r"o_proj: its 4 heads are grouped.*Heads\(count=2\)",
        ),
    ],
)
def test_an_unsafe_cut_is_refused_by_name(build, rules, message):
    snapshot = Snapshot(build())
    with pytest.raises(ValueError, match=message):
        tsx.compress(snapshot.model, rules)
    snapshot.assert_unchanged()


def test_row_scope_is_refused_for_whole_rows():
    with pytest.raises(ValueError, match="scope 'row' has no meaning"):
        Prune("0", 0.5, pattern=Rows(), scope="row")


@pytest.mark.parametrize(
    ("hidden", "resized", "message"),
    [
        (48, {}, "0: the file shrinks its out_features from 64, and here it is 48"),
        (64, {"0": {"out_features": [64, 30]}}, r"0\.weight is \[32, 48\] in the file"),
        (64, {"0": {"out_features": [64, 10**12]}}, "which cannot be"),
        (64, {"1": {"training": [1, 1]}}, "which cannot be"),
        (64, {"9": {"num_heads": [2, 1]}}, "9: .*no such module"),
    ],
)
def test_a_shrunk_file_that_does_not_fit_changes_nothing(hidden, resized, message, tmp_path):
    tsx.save(tsx.compress(models.mlp(), rows_of("0")).pack(), path := tmp_path / "m")
    with safe_open(path, "pt") as file:
        manifest = json.loads(file.metadata()["torchsparse_ext"])
    manifest["resized"] |= resized
    save_file(copy.deepcopy(load_file(path)), path, {"torchsparse_ext": json.dumps(manifest)})
    model = models.mlp(hidden=hidden)
    snapshot, before = Snapshot(model), sizes(model)
    with pytest.raises(ValueError, match=message):
        tsx.load(model, path)
    snapshot.assert_unchanged()
    assert sizes(model) == before
