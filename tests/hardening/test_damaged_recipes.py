"""A damaged recipe is a ValueError that changes nothing, or else one that runs."""

import json

import pytest
import torch
import yaml
from hypothesis import given, settings

import torchsparse_ext as tsx
from tests.hardening.damage import damage_bytes, damage_json, places, rngs
from tests.hardening.test_damaged_files import STORED, assert_layers_work, fingerprint
from tests.release.test_files import Techniques, build
from torchsparse_ext.rules import Rule
from torchsparse_ext.rules.recipe import read_recipe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SAMPLES = {"recipe.yaml": build, "techniques/recipe.yaml": Techniques, "fitted/recipe.yaml": build}
TAGS = ["int", "float", "bool", "null", "str", "seq", "map", "set", "binary", "timestamp", "merge"]
PIECES = [f" !!{tag} ".encode() for tag in TAGS] + [
    bytes([c]) for c in b"[]{}:,-?'\"\\\t\n#%=|\0\xff"
]
PIECES += [b" &a ", b" *a ", b" <<: ", b"---\n", b"2001-13-45", b"1e999", b"1__", b'"\\Uffffffff"']


@settings(max_examples=settings().max_examples * 2)
@given(rng=rngs)
def test_a_recipe_with_wrong_text(tmp_path, rng):
    raw = (STORED / rng.choice(list(SAMPLES))).read_bytes()
    for _ in range(rng.choice([1, 1, 2, 4])):
        starts = [at + 1 for at, byte in enumerate(raw) if byte == ord(":")]
        at = rng.choice(starts)
        at_a_value = raw[:at] + b" " + rng.choice(PIECES) + raw[at:]
        raw = at_a_value if rng.randrange(2) else damage_bytes(rng, raw, PIECES)
    (path := tmp_path / "recipe.yaml").write_bytes(raw)
    try:
        rules = read_recipe(path)
    except ValueError as error:
        assert str(error).startswith(str(path))
    else:
        assert rules and all(isinstance(rule, Rule) for rule in rules)


@settings(max_examples=settings().max_examples * 2)
@given(rng=rngs)
def test_a_recipe_with_wrong_values(tmp_path, rng):
    sample = rng.choice(list(SAMPLES))
    recipe, model = yaml.safe_load((STORED / sample).read_text()), SAMPLES[sample]()
    for _ in range(rng.choice([1, 1, 2])):
        damage_json(rng, recipe)
    assert_refused_or_runs(recipe, model, tmp_path)


@pytest.mark.parametrize("sample", SAMPLES)
def test_each_value_of_a_recipe_may_be_too_large_for_a_float(tmp_path, sample):
    recipe = yaml.safe_load((STORED / sample).read_text())
    for holder, key in places(recipe):
        plain, holder[key] = holder[key], 10**400
        assert_refused_or_runs(recipe, SAMPLES[sample](), tmp_path)
        holder[key] = plain


def assert_refused_or_runs(recipe, model, tmp_path):
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    before = fingerprint(model)
    try:
        compressor = tsx.compress(model, tmp_path / "recipe.json", total_steps=4)
    except ValueError:
        assert fingerprint(model) == before
    else:
        for _ in range(4):
            compressor.step()
        with torch.no_grad():
            assert_layers_work(model)
