import json

import pytest
from torch import nn

import torchsparse_ext as tsx
from tests import models
from torchsparse_ext.rules.recipe import read_recipe

RULES = [
    tsx.Prune(["0", nn.Linear], pattern="2:4", schedule=tsx.Schedule(end=0.1, every=10)),
    tsx.Quantize("2", 4, group_size=None, symmetric=False, schedule=tsx.Schedule(0.7)),
]
AS_DICT = {
    "rules": [
        {
            "type": "prune",
            "targets": ["0", {"class": "Linear"}],
            "pattern": "2:4",
            "schedule": {"end": 0.1, "every": 10},
        },
        {
            "type": "quantize",
            "targets": "2",
            "bits": 4,
            "group_size": None,
            "symmetric": False,
            "schedule": {"start": 0.7},
        },
    ]
}
AS_YAML = """\
version: 1
rules:
  - type: Prune
    targets: ["0", {class: nn.linear}]
    pattern: 2:4
    schedule: {end: 1e-1, every: 1e1}
  - type: quantize
    targets: "2"
    Bits: 4
    group_size: None
    symmetric: FALSE
    schedule: {start: 70\N{NO-BREAK SPACE}%}
"""


def test_a_dict_or_its_list_describes_the_rules():
    assert read_recipe(AS_DICT) == read_recipe(AS_DICT["rules"]) == RULES


@pytest.mark.parametrize("text", [AS_YAML, json.dumps(AS_DICT, indent="\t")], ids=["yaml", "json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_people_save_them(tmp_path, text, encoding):
    path = tmp_path / "recipe"
    path.write_text(text, encoding, newline="\r\n")
    assert read_recipe(path) == RULES
    model = models.mlp()
    tsx.compress(model, str(path), total_steps=100)
    assert list(models.training_layers(model)) == ["0", "2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at least one rule"),
        ("rules: [", "neither JSON nor YAML"),
        ("{version: 2, rules: []}", "version 2.*upgrade"),
        ("{version: '1', rules: []}", "version must be a positive whole number, found '1'"),
        ("- {type: prune., targets: a}", "needs a type.*found 'prune.'"),
        ("rule: []", "did you mean 'rules'"),
        ("- {targets: a}", r"rules\[0\]: a rule needs a type"),
        ("- {type: quantize, targets: a}", "'bits' is missing"),
        ("- {type: prune, targets: a, sparsty: 0.5}", "did you mean 'sparsity'"),
        ("- {type: prune, targets: a, sparsity: 90}", "share of zeros.*found 90"),
        ("- {type: prune, targets: a, sparsity: 0.5, sparsity: 0.6}", "given twice"),
        ('[{"type": "prune", "type": "quantize"}]', "given twice"),
        ("- {type: prune, targets: {class: Dense}, sparsity: 0.5}", "no class 'Dense'"),
        ("- {type: prune, targets: a, sparsity: 0.5, schedule: {stop: 3}}", "unknown key 'stop'"),
        ("- {type: prune, targets: a, criterion: {type: pst, rnk: 2}}", "did you mean 'rank'"),
        ("- {type: prune, targets: a, pattern: {count: 2}}", "a pattern with options needs a type"),
        ("- {type: prune, targets: a, sparsity: 0.5, Sparsity: 0.6}", "given twice"),
        ('-\n  targets: "layer\\.1"', "at line 2.*single quotes"),
        ("- {[a]: b}", "neither JSON nor YAML"),
        ("- \x1b", "neither JSON nor YAML"),
        ("&a [*a]", "contains itself"),
        ("- !!python/name:os.getcwd", "neither JSON nor YAML"),
    ],
)
def test_a_wrong_recipe_names_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"recipe.yaml: .*{message}"):
        tsx.compress(models.mlp(), tmp_path / "recipe.yaml")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [('"bits": 4', "line 5, .*Expecting ','"), (r'"exclude": "\.",', "line 4, .*double each back")],
)
def test_a_slip_in_json_is_shown_where_it_is_and_not_where_yaml_gives_up(tmp_path, wrong, message):
    text = f'[\n\t{{\n\t"type": "quantize",\n\t{wrong}\n\t"targets": "a"}}]'
    (tmp_path / "recipe.json").write_text(text)
    with pytest.raises(ValueError, match=f"not JSON at {message}"):
        read_recipe(tmp_path / "recipe.json")


def test_every_technique_has_a_recipe(tmp_path):
    (tmp_path / "recipe.yaml").write_text("""
    - {type: keep_layers, targets: layer$, layers: [0, 2]}
    - {type: prune, targets: a, sparsity: 0.5, criterion: {type: PST, rank: 4}, pattern: Rows}
    - {type: prune, targets: a, sparsity: 0.5, criterion: {type: magnitude, regrow: true}}
    - type: prune
      targets: a
      sparsity: 0.5
      criterion: movement
      pattern: {type: heads, count: 4, dependents: [Query, {class: Linear}]}
    - {type: quantize, targets: a, bits: 4, rounding: stochastic, blend: 10%}
    - {type: quantize_activations, targets: a, static: true}
    """)
    heads = tsx.Heads(["Query", nn.Linear], count=4)
    assert read_recipe(tmp_path / "recipe.yaml") == [
        tsx.KeepLayers("layer$", [0, 2]),
        tsx.Prune("a", 0.5, criterion=tsx.PST(rank=4), pattern=tsx.Rows()),
        tsx.Prune("a", 0.5, criterion=tsx.Magnitude(regrow=True)),
        tsx.Prune("a", 0.5, criterion="movement", pattern=heads),
        tsx.Quantize("a", 4, rounding="stochastic", blend=0.1),
        tsx.QuantizeActivations("a", static=True),
    ]
