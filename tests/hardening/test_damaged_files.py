"""A damaged file is refused by name and changes nothing, or else gives a model that works."""

import copy
import itertools
import json
import os
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from safetensors import safe_open
from safetensors.torch import save, save_file
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.hardening.damage import damage_bytes, damage_json, damage_tensors, rngs
from tests.numerics import assert_identical
from tests.release.test_files import Techniques, build
from torchsparse_ext.checkpoint import loading, read_contents
from torchsparse_ext.nn import PackedLayer, SparseLayer
from torchsparse_ext.transform import json_from_tensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STORED = Path(__file__).parents[1] / "fixtures" / "v1"
SAMPLES = {
    "packed.safetensors": build,
    "training.safetensors": build,
    "techniques/packed.safetensors": Techniques,
    "techniques/training.safetensors": Techniques,
    "techniques/deepspeed.safetensors": Techniques,
}
every_sample = pytest.mark.parametrize("sample", SAMPLES)
half_as_many = settings(max_examples=settings().max_examples // 2)


def read(path):
    with safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key).clone() for key in sorted(file.keys())}
        return tensors, json.loads(file.metadata()["torchsparse_ext"])


def write(path, tensors, manifest):
    path.write_bytes(save(tensors, {"torchsparse_ext": json.dumps(manifest)}))


def damage(rng, tensors, manifest):
    for _ in range(rng.choice([1, 1, 2, 3])):
        damage_json(rng, manifest) if rng.randrange(3) else damage_tensors(rng, tensors)


def fingerprint(model):
    state = {key: value.tolist() for key, value in model.state_dict().items()}
    return state, [(type(module), module.extra_repr()) for module in model.modules()]


def assert_layers_work(model):
    """Each kernel runs on what was loaded, and decodes it as the reference does."""
    for layer in model.modules():
        if isinstance(layer, PackedLayer):
            weight = layer.packed_weight
            assert_identical(weight.decode(), weight.matrix().decode())
            for tokens in (1, 9):
                x = torch.randn(tokens, weight.shape[1], dtype=weight.dtype)
                y = layer(x) if isinstance(layer, tsx.PackedLinear) else None
                y = tsx.ops.packed_linear(x, weight) if y is None else y
                assert y.shape == (tokens, weight.shape[0])
        elif isinstance(layer, SparseLayer):
            assert layer.effective_weight().shape == layer.weight.shape
    assert tsx.report(model).nbytes > 0


def assert_refused_or_works(model, path):
    before = fingerprint(model)
    try:
        tsx.load(model, path)
    except ValueError as error:
        assert str(error).startswith(str(path)) and fingerprint(model) == before
    else:
        assert_layers_work(model)


@every_sample
@half_as_many
@given(rng=rngs)
def test_a_file_with_wrong_fields_or_tensors(tmp_path, sample, rng):
    tensors, manifest = read(STORED / sample)
    damage(rng, tensors, manifest)
    write(tmp_path / "damaged", tensors, manifest)
    assert_refused_or_works(SAMPLES[sample]().eval(), tmp_path / "damaged")


@given(rng=rngs)
def test_a_file_with_a_wrong_header_or_wrong_bytes(tmp_path, rng):
    sample = rng.choice(list(SAMPLES))
    raw = (STORED / sample).read_bytes()
    if rng.randrange(2):
        raw = damage_bytes(rng, raw)
    else:
        end = 8 + int.from_bytes(raw[:8], "little")
        damage_json(rng, header := json.loads(raw[8:end]))
        text = json.dumps(header).encode()
        raw = len(text).to_bytes(8, "little") + text + raw[end:]
    (tmp_path / "damaged").write_bytes(raw)
    assert_refused_or_works(SAMPLES[sample]().eval(), tmp_path / "damaged")


@every_sample
@settings(max_examples=settings().max_examples // 5)
@given(rng=rngs)
def test_a_wrong_state_dict(sample, rng):
    """torch loads what fits before it reports the rest, so that much must be sound too."""
    model = tsx.load(SAMPLES[sample]().eval(), STORED / sample)
    state = copy.deepcopy(model.state_dict())
    if (action := rng.randrange(4)) == 0:
        key = rng.choice([key for key in state if key.endswith(("_description", "_extra_state"))])
        damage_json(rng, fields := json_from_tensor(state[key]))
        state[key] = torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)
    elif action == 1:
        key = rng.choice([key for key in state if not key.endswith(("weight", "bias"))])
        state[key] = rng.choice([None, 3, "text", [state[key]]])
    else:
        damage_tensors(rng, state)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        assert str(error).startswith("Error(s) in loading state_dict")
    except ValueError as error:
        assert str(error).startswith(("total_steps", *(key.partition(".")[0] for key in state)))
    assert_layers_work(model)


def from_pretrained(folder, **options):
    from transformers import AutoModelForCausalLM

    import torchsparse_ext.integrations.transformers  # noqa: F401

    return AutoModelForCausalLM.from_pretrained(folder, **options)


def write_folder(folder, change):
    source, tensors = STORED / "pretrained", {}
    for shard in sorted(source.glob("model-*")):
        held, manifest = read(shard)
        tensors |= held
    change(tensors, manifest)
    write(folder / "model.safetensors", tensors, manifest)
    (folder / "config.json").write_bytes((source / "config.json").read_bytes())


@settings(max_examples=settings().max_examples // 6)
@given(rng=rngs)
def test_a_folder_with_wrong_fields_or_tensors(tmp_path, rng):
    write_folder(tmp_path, partial(damage, rng))
    try:
        model = from_pretrained(tmp_path)
    except ValueError as error:
        assert str(error).startswith(str(tmp_path))
    except RuntimeError as error:  # transformers 5.27 refuses a dense tensor's shape before we do
        assert "ignore_mismatched_sizes" in str(error)
    else:
        assert_layers_work(model)


def test_a_layer_that_a_folders_manifest_has_lost_does_not_start_from_random_weights(tmp_path):
    write_folder(tmp_path, lambda _, manifest: manifest["layers"].pop(2))
    with pytest.raises(ValueError, match=r"does not list model\.layers\.0\.self_attn\.k_proj"):
        from_pretrained(tmp_path)


def set_tensor(key, value):
    return lambda tensors, _: tensors.update({key: value})


def set_rank(_, manifest):
    (entry,) = (e for e in manifest["layers"] if "in_proj" in next(iter(e["kinds"])))
    entry["pruning"]["criterion"]["rank"] = 10**12


LINEAR = "layers.0.linear1"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (set_rank, "rank 1000000000000 is above that of a 24 x 8 weight"),
        (set_tensor("compression_step", torch.tensor(-1)), "compression_step should be.*count"),
        (set_tensor("conv.compression_step", torch.tensor(1)), "conv.compression_total_steps"),
        (set_tensor("layers.0.dropout.compression_step", torch.tensor(1)), "no parameters"),
        (
            set_tensor(f"{LINEAR}.quantization.bits", torch.tensor(torch.inf)),
            "its bit width should",
        ),
        (set_tensor(f"{LINEAR}.quantization.float_share", torch.tensor(2.0)), "from 0 to 1"),
        (set_tensor(f"{LINEAR}.activation_quantizer.range", torch.ones(2) / 0), "range of its"),
        (
            set_tensor(f"{LINEAR}.output_pruning.mask", torch.arange(12).byte().view(torch.bool)),
            "bytes other than true and false",
        ),
        (lambda _, m: m.update(aliases={f"{LINEAR}.bias": "conv.0.bias"}), "holds both"),
    ],
)
def test_state_that_no_run_could_reach_is_refused(tmp_path, change, message):
    tensors, manifest = read(STORED / "techniques" / "training.safetensors")
    change(tensors, manifest)
    write(tmp_path / "damaged", tensors, manifest)
    snapshot = models.Snapshot(model := Techniques())
    with pytest.raises(ValueError, match=message):
        tsx.load(model, tmp_path / "damaged")
    snapshot.assert_unchanged()


@pytest.mark.parametrize("form", [torch.Tensor.to_sparse, torch._neg_view, lambda t: t.to("meta")])
def test_a_tensor_whose_address_is_not_that_of_its_values_reaches_no_kernel(form):
    layer = tsx.PackedLinear.from_dense(tsx.SparseLinear(64, 8, sparsity=0.9))
    state = layer.state_dict()
    with pytest.raises(ValueError, match="weight_values should be a plain tensor"):
        layer.load_state_dict(state | {"weight_values": form(state["weight_values"])})


def test_a_tensor_in_two_shards_is_refused(tmp_path):
    tensors, manifest = read(STORED / "packed.safetensors")
    for name in "ab":
        save_file(tensors, tmp_path / name, {"torchsparse_ext": json.dumps(manifest)})
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"x": "a", "y": "b"}}')
    with pytest.raises(ValueError, match="a and b both hold"):
        tsx.load(build(), tmp_path)


def test_a_file_replaced_after_its_header_was_read_must_be_alike(tmp_path):
    (path := tmp_path / "m").write_bytes((STORED / "packed.safetensors").read_bytes())
    contents = read_contents(path)
    os.utime(path, (0, 0))
    with contents.open() as fetch:
        assert torch.equal(fetch(["floats.bias"])["floats.bias"], read(path)[0]["floats.bias"])
    tsx.save(build(), path)
    with contents.open() as fetch, pytest.raises(ValueError, match="replaced while it was"):
        fetch(["floats.bias"])


@pytest.mark.parametrize("reader", ["load", "from_pretrained"])
@pytest.mark.parametrize("shard_bytes", [4000, 10**9])
def test_a_folder_saved_over_while_it_loads_gives_no_blend(
    tmp_path, monkeypatch, reader, shard_bytes
):
    import torchsparse_ext.integrations.transformers  # noqa: F401

    earlier, later = (models.one_shot(models.gpt2()).pack() for _ in range(2))
    later.transformer.h[-1].mlp.c_proj.bias.data += 1
    earlier.save_pretrained(tmp_path, max_shard_size=shard_bytes)
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    calls, read_weight = itertools.count(), loading.read_weight

    def read_while_another_saves(*args):
        if next(calls) == 1:
            later.save_pretrained(tmp_path, max_shard_size=shard_bytes)
        return read_weight(*args)

    monkeypatch.setattr(loading, "read_weight", read_while_another_saves)
    load = partial(tsx.load, models.gpt2()) if reader == "load" else from_pretrained
    if reader == "load" and shard_bytes == 10**9:  # it holds its one file open
        assert torch.equal(models.logits(load(tmp_path)), models.logits(earlier))
    else:
        with pytest.raises(ValueError, match="replaced while it was being read"):
            load(tmp_path)


@pytest.mark.parametrize("variant", [None, "small"])
def test_a_folder_caught_between_two_renames_gives_no_blend(tmp_path, monkeypatch, variant):
    import torchsparse_ext.integrations.transformers  # noqa: F401

    earlier, later = (models.one_shot(models.gpt2()).pack() for _ in range(2))
    options, replace, loads = {"max_shard_size": 4000, "variant": variant}, Path.replace, []
    earlier.save_pretrained(tmp_path, **options)

    def rename_and_load(source, target):
        replace(source, target)
        try:
            found = type(later).from_pretrained(tmp_path, variant=variant)
        except (OSError, ValueError):
            loads.append("refused")
        else:
            loads.append(
                "new" if torch.equal(models.logits(found), models.logits(later)) else "other"
            )

    monkeypatch.setattr(Path, "replace", rename_and_load)
    later.save_pretrained(tmp_path, **options)
    assert len(loads) > 6 and loads == ["refused"] * (len(loads) - 1) + ["new"]


def test_shards_whose_index_goes_after_they_were_listed_are_refused(tmp_path, monkeypatch):
    from torchsparse_ext.integrations.transformers import _loading

    (model := models.one_shot(models.gpt2()).pack()).save_pretrained(tmp_path, max_shard_size=4000)

    def read_during_a_save(files, plain=_loading.contents_of):
        (tmp_path / "model.safetensors.index.json").unlink()
        return plain(files)

    monkeypatch.setattr(_loading, "contents_of", read_during_a_save)
    with pytest.raises(ValueError, match="its index has gone"):
        type(model).from_pretrained(tmp_path)


def test_a_missing_shard_is_named_briefly(tmp_path):
    index = {"weight_map": {"x": "\x1b" + "a" * 10**6}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(FileNotFoundError, match="this shard is missing") as caught:
        tsx.load(build(), tmp_path)
    assert len(str(caught.value)) < 2000 and str(caught.value).isprintable()


def test_nothing_is_unpickled(tmp_path):
    class LeavesAMark:
        def __reduce__(self):
            return Path.touch, (tmp_path / "mark",)

    torch.save({"weight": LeavesAMark()}, tmp_path / "pytorch_model.bin")
    (tmp_path / "plain").write_bytes(pickle.dumps(LeavesAMark()))
    for path in (tmp_path / "pytorch_model.bin", tmp_path / "plain", tmp_path):
        with pytest.raises((ValueError, FileNotFoundError), match="safetensors"):
            tsx.load(nn.Linear(2, 2), path)
    assert not (tmp_path / "mark").exists()


def test_a_packed_folder_with_only_a_pickle_is_not_unpickled(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_bytes((STORED / "pretrained" / "config.json").read_bytes())
    torch.save({"lm_head.weight": torch.zeros(2)}, tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("it was unpickled"))
    with pytest.raises(ValueError, match="not a safetensors file"):
        from_pretrained(tmp_path, dtype=torch.float32)
