"""A file past a limit of docs/file-format.md is refused, within caps on memory and CPU time."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.hardening.children import exit_code_of, on_linux, status_bytes
from torchsparse_ext.checkpoint import contents, limits
from torchsparse_ext.compat import deepspeed
from torchsparse_ext.formats import MAX_SIDE
from torchsparse_ext.rules import recipe

EMPTY = {"format_version": 1, "layers": [], "aliases": {}}


def assert_refused_under_caps(action, message):
    def attempt():
        with pytest.raises(ValueError, match=message) as refusal:
            action()
        assert len(str(refusal.value)) <= 2000

    assert exit_code_of(attempt, DATA=status_bytes("VmData") + (512 << 20), CPU=20) == 0


def with_holes(path, size):
    """The zeros that this appends take no room on disk."""
    path.touch()
    os.truncate(path, size)
    return path


def write_header(path, text, shape=(0,)):
    nbytes = 4 * shape[0]
    tensor = {"dtype": "F32", "shape": shape, "data_offsets": [0, nbytes]}
    header = json.dumps({"__metadata__": {"torchsparse_ext": text}, "0.bias": tensor}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    return with_holes(path, 8 + len(header) + nbytes)


def with_layers(text):
    return json.dumps(EMPTY).replace("[]", text)


def with_a_vast_header(path):
    path.write_bytes((1 << 32).to_bytes(8, "little"))
    return with_holes(path, 1 << 33)


def with_index(path, text, size=None):
    path.mkdir()
    (path / contents.INDEX_NAME).write_text(text)
    return with_holes(path / contents.INDEX_NAME, size or len(text)).parent


def with_manifest(**fields):
    return lambda path: write_header(path, json.dumps(EMPTY | {k: f() for k, f in fields.items()}))


def many_faults():
    """Listing all of these would take more memory than the cap allows."""
    return dict.fromkeys(map(str, range(limits.MANIFEST.values // 3)), 0)


FILES = {
    "manifest bytes": (lambda p: write_header(p, " " * (2**25 + 1)), "33,554,432 bytes"),
    "manifest values": (
        lambda p: write_header(p, with_layers(f"[{'0,' * 2**21}0]")),
        "2,097,152 val",
    ),
    "manifest objects": (with_manifest(layers=lambda: [{}] * 2**19), "524,288 objects"),
    "manifest depth": (lambda p: write_header(p, with_layers("[" * 10**6)), "is damaged"),
    "wrong values": (lambda p: write_header(p, with_layers(f"[{'0,' * 2**20}0]")), "at layers.0"),
    "wrong aliases": (with_manifest(aliases=many_faults), "at aliases.0: "),
    "wrong fields": (with_manifest(layers=lambda: [many_faults()]), "layers.0: it has too many"),
    "wrong indices": (with_manifest(resized=lambda: {"0": {"a": [""] * 2**20}}), "at resized.0.a"),
    "header bytes": (with_a_vast_header, "not a safetensors file.* 100,000,000 bytes"),
    "header values": (lambda p: write_header(p, "{}", [0] * 2**22), "header is.* 4,194,304 values"),
    "index bytes": (lambda p: with_index(p, "", 1 << 33), "index.json: .* 100,000,000 bytes"),
    "index values": (lambda p: with_index(p, f"[{'[],' * 2**23}0]"), "1,048,576 values"),
    "dimensions": (lambda p: write_header(p, "{}", [0] * 2**20), "in 64 dimensions"),
    "tensor": (lambda p: write_header(p, json.dumps(EMPTY), [2**36 + 1]), "68,719,476,736 elem"),
    "empty tensor": (lambda p: write_header(p, json.dumps(EMPTY), [0, 2**62]), "68,719,476,736"),
    "memory": (lambda p: write_header(p, json.dumps(EMPTY), [2**33]), "cannot map|the model has"),
}


@on_linux
@pytest.mark.parametrize("limit", FILES)
def test_a_file_past_a_limit(tmp_path, limit):
    make, message = FILES[limit]
    path, model = make(tmp_path / "model"), models.mlp()
    assert_refused_under_caps(lambda: tsx.load(model, path), f"model: .*({message})")


def doubling(link, first="{k: 1}", times=25):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{i + 1}: &a{i + 1} {link.replace('_', f'*a{i}')}\n" for i in range(times)
    )


RECIPES = {
    "json depth": (lambda: "[" * 10**5, "nested more than 32"),
    "yaml depth": (lambda: "- " * 10**4, "nested more than 32"),
    "values": (lambda: "-\n" * 500_000, "more than 65,536 values"),
    "brackets": (lambda: f"a: [{('[' * 150 + ']' * 150 + ',') * 3000}]", "nested more than 32"),
    "digits": (lambda: f"- {{type: quantize, targets: a, bits: '{'1' * 10**6}'}}", "bits"),
    "aliases": (lambda: doubling("[_, _]"), "more than 65,536 values"),
    # Newer releases of PyYAML copy each entry only once, and get as far as the keys.
    "merges": (lambda: doubling("{<<: [_, _]}"), "(more than 65,536 values|unknown key)"),
    "aliases of text": (lambda: doubling("[_, _]", "x" * 10**5, 15), "16,777,216 characters"),
    "base 60": (lambda: "- !!int 1" + ":1" * 10**5, "invalid literal"),
}


@on_linux
@pytest.mark.parametrize("limit", RECIPES)
def test_a_recipe_past_a_limit(tmp_path, limit):
    make, message = RECIPES[limit]
    (path := tmp_path / "recipe.yaml").write_text(make())
    assert_refused_under_caps(lambda: recipe.read_recipe(path), f"recipe.yaml: .*{message}")


@on_linux
@pytest.mark.parametrize("read", [recipe.read_recipe, deepspeed.get_compression_config])
def test_a_vast_file_is_not_read_to_its_end(tmp_path, read):
    path = with_holes(tmp_path / "weights", 1 << 33)
    assert_refused_under_caps(lambda: read(path), "weights: .*limit of 1,048,576 bytes")


@on_linux
def test_a_weight_with_too_long_a_side_is_refused_by_name():
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].weight = nn.Parameter(torch.ones(1, 1).expand(1, MAX_SIDE + 1))
    rules = [tsx.Prune("0", 0.5)]
    assert_refused_under_caps(lambda: tsx.compress(model, rules), "0.*1,073,741,824 rows or col")
    weight = model[0].weight.detach()
    assert_refused_under_caps(lambda: tsx.ops.fake_quantize(weight, 2, None), "smaller group_size")


@on_linux
def test_vast_settings_in_a_state_dict_are_not_parsed():
    layer = tsx.SparseLinear(8, 8, sparsity=0.5)
    vast = torch.zeros(1, dtype=torch.uint8).expand(1 << 33)
    state = layer.state_dict() | {"pruning._extra_state": vast}
    assert_refused_under_caps(lambda: layer.load_state_dict(state), "up to 65,536 bytes")


def test_save_keeps_to_the_limits_of_load(tmp_path, monkeypatch):
    model = tsx.compress(models.mlp(), [tsx.Prune("0", 0.5)]).pack()
    for name in ("HEADER", "MANIFEST"):
        monkeypatch.setattr(limits, name, getattr(limits, name)._replace(values=10))
        with pytest.raises(ValueError, match=f"m: its {name.lower()} is past the limit"):
            tsx.save(model, tmp_path / "m")
    model.register_buffer("vast", torch.zeros(1).expand(limits.MAX_ELEMENTS + 1))
    with pytest.raises(ValueError, match=r"vast is \[68719476737\]"):
        tsx.save(model, tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_seventy_thousand_layers_are_within_the_limits(tmp_path):
    """The text for one layer with a long name is repeated."""
    name = "model_decoder_layers_9999_mlp_down_proj_0"
    model = nn.ModuleDict({name: nn.Linear(256, 64, bias=False)})
    rules = [tsx.Prune(name, 0.9), tsx.Quantize(name, 4, symmetric=False)]
    tsx.save(tsx.compress(model, rules).pack(), tmp_path / "m")
    manifest = contents.read_contents(tmp_path / "m").manifest_text
    limits.MANIFEST.check("manifest", manifest * 70_272)
    limits.HEADER.check("header", contents.header_text(tmp_path / "m") * 70_272)


def test_the_documented_limits_are_the_real_ones():
    page = (Path(__file__).parents[2] / "docs" / "file-format.md").read_text("utf-8")
    real = [MAX_SIDE, *limits.MANIFEST, *limits.HEADER, *limits.INDEX]
    real += [v for m in (recipe, limits) for k, v in vars(m).items() if k.startswith("MAX_")]
    assert [limit for limit in real if f" {limit:,} " not in page] == []
