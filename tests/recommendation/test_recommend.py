import copy
import itertools
import random
import re
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn

import torchsparse_ext as tsx
from tests import models
from torchsparse_ext.recommendation import costs, search
from torchsparse_ext.recommendation.frontier import Frontier
from torchsparse_ext.recommendation.settings import Setting, patterns_for
from torchsparse_ext.rules.recipe import read_recipe
from torchsparse_ext.utils import progress


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    monkeypatch.setattr("torchsparse_ext.comparison.timing._MAX_ROUNDS", 1)
    monkeypatch.setattr(costs, "_ROUNDS", 1)


def applied(model, rules, batches=()):
    compressor = tsx.compress(copy.deepcopy(model), rules)
    if compressor.needs_calibration:
        compressor.calibrate(batches)
    return compressor.pack()


def widths(model):
    """Return the bit widths of the weight and the inputs, for each packed layer."""
    layers = tsx.report(applied(model, tsx.recommend(model))).layers
    return {row.name: (row.bits, row.activation_bits) for row in layers if row.state == "packed"}


def test_a_language_model_gets_4_bits_and_its_ends_8():
    found = widths(models.llama())
    assert (found.pop("model.embed_tokens"), found.pop("lm_head")) == ((8, None), (8, None))
    assert len(found) == 14 and {*found.values()} == {(4, 8)}


@pytest.mark.parametrize(
    "build", [models.bert, models.t5, models.vit, models.resnet, models.mlp, models.Encoder]
)
def test_any_other_model_gets_8_bits_and_multiplies_in_integers(build):
    found = widths(build())
    assert all(
        inputs == 8
        for name, (_, inputs) in found.items()
        if "embed" not in name and name != "shared"
    )
    assert {bits for bits, _ in found.values()} == {8}


def test_the_first_convolutions_stay_floats_and_the_rest_get_groups():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 128], depths=[1, 2])
    model = transformers.ResNetModel(config)
    rows = tsx.report(applied(model, tsx.recommend(model))).layers
    assert {row.state for row in rows if "stages.0" in row.name} == {"dense"}
    assert {row.group_size for row in rows if "stages.1.layers.1" in row.name} == {32}


def test_depthwise_filters_and_routers_stay_floats():
    config = transformers.MobileNetV2Config(depth_multiplier=0.25)
    names = widths(transformers.MobileNetV2Model(config))
    assert "layer.13.expand_1x1.convolution" in names and not any("3x3" in name for name in names)

    experts = nn.ModuleList(nn.Linear(8, 4) for _ in range(4))
    mixture = nn.ModuleList([nn.ModuleDict({"gate": nn.Linear(8, 4), "experts": experts})])
    assert [*widths(mixture)] == [f"0.experts.{index}" for index in range(4)]


@pytest.mark.parametrize("name", ["recipe.yaml", "recipe.json"])
def test_the_rules_can_be_saved_as_a_recipe(tmp_path, name):
    rules = tsx.recommend(models.gpt2(), [models.tokens()])
    rules.save(tmp_path / name)
    assert read_recipe(tmp_path / name) == rules and any(rule.needs_data for rule in rules)


class Branches(nn.Module):
    """Two branches alike, one of which hardly reaches the output."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet, self.norm = nn.Linear(64, 64), nn.Linear(64, 64), nn.LayerNorm(64)

    def forward(self, x):
        return self.norm(self.loud(x) + 0.02 * self.quiet(x))


def random_batches(count=6):
    return list(torch.randn(count, 128, 64))


@pytest.mark.parametrize("fidelity", [0.9, 0.99, 0.9995, 0.999999])
def test_the_fidelity_holds_on_unseen_data_and_the_sensitive_layer_is_spared(fidelity):
    model, batches = Branches(), random_batches()
    before = models.Snapshot(model)
    packed = applied(model, tsx.recommend(model, batches, fidelity=fidelity, goal="size"), batches)
    before.assert_unchanged()
    loss = 1 - tsx.compare(model, packed, random_batches()).fidelity
    assert (1 - fidelity) / 20 < loss < 1.1 * (1 - fidelity)
    report = tsx.report(packed)
    assert report["quiet"].nbytes < report["loud"].nbytes


@pytest.mark.parametrize("is_sparse_faster", [False, True])
def test_for_speed_a_layer_is_pruned_only_where_this_machine_gains_by_it(
    monkeypatch, is_sparse_faster
):
    def seconds(layer, _):
        density = float(layer.weight.count_nonzero() / layer.weight.numel())
        return density if is_sparse_faster else 2 - density

    monkeypatch.setattr(costs, "_seconds", seconds)
    monkeypatch.setattr(
        "torchsparse_ext.comparison.comparing.seconds_in_turns",
        lambda calls: [seconds(call.args[0].quiet, None) for call in calls],
    )
    rules = tsx.recommend(Branches(), random_batches(), fidelity=0.99)
    pruned = [rule.targets for rule in rules if isinstance(rule, tsx.Prune)]
    assert pruned == [["^quiet$"]] * is_sparse_faster


@pytest.mark.parametrize(
    ("fidelity", "speedup", "wins"),
    [
        (0.98, 1.0, True),
        (0.965, 0.97, True),
        (0.98, 0.9, False),
        (0.95, 1.03, False),
        (0.95, 1.1, True),
    ],
)
def test_a_tie_in_speed_goes_to_the_later_trial_unless_it_keeps_less(
    monkeypatch, fidelity, speedup, wins
):
    monkeypatch.setattr(search, "speedup_over", lambda *_: speedup)
    model, batches = Branches(), random_batches(2)
    found = search.Search(search.Task(model, Branches, batches, batches, batches[0], "speed"))
    found.best, found._model = search.Trial({}, 0.97, 0.01, 100, 0.6, 10.0, 0.0), model
    assert found._beats_best(replace(found.best, fidelity=fidelity), Branches()) == wins


def test_the_batches_that_measure_are_not_calibrated_on(monkeypatch):
    seen, calibrate, batches = set(), tsx.Compressor.calibrate, random_batches()

    def spy(self, given, forward):
        seen.update(map(id, given))
        calibrate(self, given, forward)

    monkeypatch.setattr(tsx.Compressor, "calibrate", spy)
    tsx.recommend(Branches(), iter(batches), fidelity=0.99, goal="size")
    assert [id(batch) in seen for batch in batches] == [True, False, True] * 2


def mixtral():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
    config = transformers.MixtralConfig(vocab_size=models.VOCAB, **sizes, **heads)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.filterwarnings("ignore:.*(too little data|nested tensors)")
@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (models.resnet, lambda: torch.randn(8, 3, 16, 16)),
        (lambda: models.gpt2(n_layer=1), lambda: torch.randint(models.VOCAB, (8, 12))),
        (mixtral, lambda: torch.randint(models.VOCAB, (8, 12))),
        (models.Encoder, lambda: torch.randint(1, models.VOCAB, (8, 12))),
    ],
    ids=["convolutions", "tied", "experts", "attention"],
)
def test_the_search_takes_every_kind_of_layer(build, batch):
    model, batches = build().eval(), [{"x": batch()} for _ in range(3)]

    def forward(model, batch):
        return model(batch["x"])

    with torch.inference_mode():
        rules = tsx.recommend(model, batches, fidelity=0.8, forward=forward)
    compressor = tsx.compress(copy.deepcopy(model), rules)
    if compressor.needs_calibration:
        compressor.calibrate(batches[::2], forward)
    assert tsx.compare(model, compressor.pack(), batches[1:2], forward).fidelity >= 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"goal": "fast"}, "goal must be 'speed' or 'size'"),
        ({"fidelity": 98}, "at most 1, as in 0.98"),
        ({"fidelity": 0.9, "batches": None}, "at least two batches"),
        ({"fidelity": 1.0, "goal": "size"}, "no compression was found.*Ask for less"),
        ({"model": nn.ReLU()}, "no linear layer or convolution"),
        ({"model": tsx.compress(Branches(), tsx.Prune("loud", 0.5)).pack()}, "compressed already"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=f"recommend: .*{message}"):
        tsx.recommend(**{"model": Branches(), "batches": random_batches(2)} | options)


def test_the_frontier_keeps_within_its_error_and_near_the_best_cost():
    generator, names, settings = random.Random(0), "abcde", [Setting(bits) for bits in range(4)]
    errors = {n: {s: generator.random() * s.bits**2 for s in settings} for n in names}
    prices = {n: {s: generator.uniform(1, 2) / (1 + s.bits) for s in settings} for n in names}
    frontier = Frontier(errors, prices)
    plans = [dict(zip(names, own, strict=True)) for own in itertools.product(settings, repeat=5)]
    for error in (0, 1, 2, 4, 8, 99):
        best = min(frontier.cost_of(plan) for plan in plans if frontier.error_of(plan) <= error)
        plan = frontier.plan_within(error)
        assert frontier.error_of(plan) <= error and frontier.cost_of(plan) <= 1.15 * best


def test_patterns_match_just_the_chosen_names():
    names = [f"a.{i}.b+{kind}.{j}" for i in (1, 2, 12) for kind in "xy" for j in range(2)] + [
        "",
        "0",
    ]
    for seed in range(20):
        chosen = random.Random(seed).sample(names, 1 + seed % len(names))
        patterns = patterns_for(chosen, names)
        assert {n for n in names if any(re.search(p, n) for p in patterns)} == set(chosen)
    assert patterns_for(["h.0.up", "h.1.up"], ["h.0.up", "h.1.up", "up"]) == [r"^h\.\d+\.up$"]


def test_timed_work_runs_until_the_clock_is_up(monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", itertools.count(0, 0.375).__next__)
    assert list(progress.timed("", 2.0)) == [0, 0.375, 0.75, 1.5, 1.875]
