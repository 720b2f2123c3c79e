"""Files: what they record, and every way in which one can be wrong."""

import json
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.models import Snapshot


def build():
    return models.mlp(50, 24)


@pytest.fixture
def path(tmp_path):
    rules = [tsx.Prune("2", 0.8, pattern="4x1"), tsx.Quantize("2", 4, group_size=16)]
    rules += [tsx.Prune("0", 0.8)]
    tsx.save(tsx.compress(build(), rules).pack(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def read_manifest(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["torchsparse_ext"])


def assert_refused(model, path, message):
    snapshot = Snapshot(model)
    with pytest.raises(ValueError, match=f"model.safetensors: .*{message}"):
        tsx.load(model, path)
    snapshot.assert_unchanged()


def test_the_file_records_pattern_bits_and_group_size(path):
    manifest = read_manifest(path)
    packed = manifest["layers"][1]["packed"]
    assert manifest["format_version"] == 1
    assert (packed["pattern"], packed["bits"], packed["group_size"]) == ("4x1", 4, 16)


def test_the_documented_encoding_decodes_by_hand(path):
    tensors = load_file(path)

    def numbers(key, bits, count):
        stream = int.from_bytes(bytes(tensors[key].flatten().tolist()), "little")
        return [stream >> bits * i & (1 << bits) - 1 for i in range(count)]

    present = torch.tensor(numbers("2.weight_bitmask", 1, 8 * 24)).view(8, 24).bool()
    levels = torch.zeros(8, 24)
    levels[present] = torch.tensor(numbers("2.weight_codes", 4, present.sum())).float() - 8
    weight = levels * tensors["2.weight_scales"].repeat_interleave(16, 1)[:, :24]
    assert torch.equal(weight, tsx.load(build(), path)[2].weight)


def test_saving_a_loaded_model_gives_the_same_file(path):
    tsx.save(tsx.load(build(), path), path.with_name("again"))
    assert path.with_name("again").read_bytes() == path.read_bytes()


def test_a_plain_model_round_trips(tmp_path):
    model = models.convnet().to(memory_format=torch.channels_last)
    tsx.save(model, tmp_path / "m")
    loaded = tsx.load(models.convnet(), tmp_path / "m")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_loaded_model_does_not_depend_on_its_file(path):
    model, x = tsx.load(build(), path), torch.randn(2, 50)
    expected = model(x)
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("share", [0, 0.002, 0.1, 0.6, 0.999])
def test_a_truncated_file_is_refused(path, share):
    os.truncate(path, int(share * path.stat().st_size))
    assert_refused(build(), path, "truncated")


def test_a_foreign_or_missing_file_is_refused(path):
    save_file(build().state_dict(), path)
    assert_refused(build(), path, "no torchsparse_ext manifest")
    torch.save(build().state_dict(), path)
    assert_refused(build(), path, "not a safetensors file")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        tsx.load(build(), path.with_name("nowhere"))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: models.mlp(50, 24, 12), "2: the saved weight is 8 x 24 and this layer's 12 x 24"),
        (lambda: build()[:1], "2: the model has no such layer"),
        (lambda: build().append(nn.LayerNorm(8)), "the model has 3.bias"),
        (lambda: build()[:2].append(nn.Linear(24, 8, bias=False)), "the file has 2.bias"),
        (lambda: build()[:2].append(nn.Embedding(8, 24)), "2: .*'embedding'"),
        (lambda: build().bfloat16(), r"0: .*float32 in the file and bfloat16.*\.to\(torch.float32"),
    ],
)
def test_a_mismatched_model_is_refused(path, other, message):
    assert_refused(other(), path, message)


def test_a_meta_model_is_refused(path):
    with pytest.raises(ValueError, match="meta device"):
        tsx.load(build().to("meta"), path)


@pytest.mark.parametrize("targets", ["mlp", "wte"])
def test_a_tie_that_the_file_lacks_is_refused(path, targets):
    untied = models.gpt2(tie_word_embeddings=False)
    tsx.save(tsx.compress(untied, [tsx.Quantize(targets, 4)]).pack(), path)
    assert_refused(models.gpt2(), path, "lm_head")


def set_field(**fields):
    return lambda tensors, manifest: manifest["layers"][1]["packed"].update(fields)


def edit_tensor(key, edit):
    return lambda tensors, manifest: tensors.update({key: edit(tensors[key])})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _, manifest: manifest.update(format_version=2), "format version 2.*upgrade"),
        (lambda _, manifest: manifest.update(layers=3), "manifest is wrong at layers"),
        (lambda _, manifest: manifest.update(aliases={"a": "b"}), "does not hold"),
        (lambda tensors, _: tensors.pop("2.weight_scales"), "2: its tensor 'scales' is missing"),
        (lambda tensors, _: tensors.pop("2.weight_bitmask"), "2: its tensor 'codes' should be"),
        (set_field(bits=8), "2: its tensor 'codes' should be"),
        (set_field(bits=40), "from 1 to 8"),
        (set_field(group_size=4), "'scales' should be"),
        (set_field(group_size=None), "contradicts itself"),
        (set_field(group_size=10**6), "contradicts itself"),
        (set_field(group_size=10**30), "group_size is past"),
        (lambda _, manifest: manifest["layers"].extend(manifest["layers"][:1]), "lists 0 twice"),
        (set_field(symmetric=False), "'zero_points' is missing"),
        (set_field(colour="red"), "unknown field"),
        (edit_tensor("2.weight_bitmask", lambda t: t | 255), "'codes' should be"),
        (edit_tensor("0.weight_bitmask", lambda t: t | 128), "beyond the last"),
        (edit_tensor("0.weight_values", lambda t: t[1:].clone()), "'values' should be"),
        (edit_tensor("2.weight_scales", lambda t: t / 0), "NaN or infinity"),
        (edit_tensor("2.weight_scales", lambda t: t.half()), "should be torch.bfloat16"),
        (edit_tensor("2.bias", lambda t: t[1:].clone()), r"2.bias is \[7\] in the file"),
    ],
)
def test_a_damaged_file_is_refused(path, damage, message):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    manifest = read_manifest(path)
    damage(tensors, manifest)
    save_file(tensors, path, {"torchsparse_ext": json.dumps(manifest)})
    assert_refused(build(), path, message)


def test_save_names_a_bad_path_and_keeps_permissions(path):
    with pytest.raises(FileNotFoundError, match="does not exist; create it"):
        tsx.save(build(), path.parent / "missing" / "m")
    with pytest.raises(IsADirectoryError, match="name a file"):
        tsx.save(build(), path.parent)
    path.chmod(0o640)
    tsx.save(build(), path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_part_that_holds_only_the_later_layer_of_a_tie_is_saved_whole(path):
    model, ids, rules = models.t5(), models.tokens(), [tsx.Prune("shared", 0.8)]
    compressor = tsx.compress(model, rules)
    for finish in (lambda: None, compressor.pack):
        finish()
        snapshot = Snapshot(model)
        tsx.save(model.encoder, path)
        snapshot.assert_unchanged()
        assert torch.equal(tsx.load(models.t5().encoder, path)(ids)[0], model.encoder(ids)[0])
    other, state = tsx.compress(models.t5(), rules).pack().encoder, model.encoder.state_dict()
    other.load_state_dict(state)
    assert torch.equal(other(ids)[0], model.encoder(ids)[0])
    with pytest.raises(RuntimeError, match=r"embed_tokens\.weight_description"):
        other.load_state_dict({k: v for k, v in state.items() if "embed_tokens" not in k})


def test_a_model_of_which_a_part_was_compressed_reloads(path):
    model = nn.Sequential(build())
    tsx.compress(model[0], [tsx.Prune("0", 0.8)]).step()
    tsx.save(model, path)
    loaded = tsx.load(nn.Sequential(build()), path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_save_refuses_what_load_would(path):
    model, before = tsx.SparseLinear(8, 4, sparsity=0.8), path.read_bytes()
    model.weight.data *= 1e9
    with pytest.raises(ValueError, match="NaN or infinity"):
        tsx.save(tsx.PackedLinear.from_dense(model).half(), path)
    with pytest.raises(ValueError, match="float64"):
        tsx.save(model.double(), path)
    tsx.compress(model := build(), [tsx.QuantizeActivations("2", static=True)])
    model[2].activation_quantizer.range.fill_(torch.nan)
    with pytest.raises(ValueError, match="2: the range of its input"):
        tsx.save(model, path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "make",
    [lambda: torch.eye(2).to_sparse(), lambda: torch.ones(2).cdouble(), nn.UninitializedParameter],
)
def test_a_tensor_that_no_file_can_hold_is_named(path, make):
    model = build()
    model[2].odd = odd if isinstance(odd := make(), nn.Parameter) else nn.Buffer(odd)
    with pytest.raises(ValueError, match=r"model\.safetensors: .*2\.odd"):
        tsx.save(model, path)


def test_a_models_own_odd_buffers_come_back(path):
    def with_buffers(values):
        model = build()
        model.class_weight_description, model.negated = map(nn.Buffer, values)
        return model

    tsx.save(with_buffers([values := torch.ones(2), torch._neg_view(values)]), path)
    loaded = tsx.load(with_buffers([torch.zeros(2), torch.zeros(2)]), path)
    assert loaded.class_weight_description.tolist() == [1, 1] == (-loaded.negated).tolist()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_save_does_not_replace_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe: is a pipe or a device"):
        tsx.save(build(), tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_a_packed_state_dict_is_not_taken_for_a_file_of_ours(path):
    save_file(tsx.load(build(), path).state_dict(), path)
    assert_refused(build(), path, "bare state dict.*torchsparse_ext.save")


@pytest.mark.parametrize("lazy", [nn.LazyLinear(4), nn.LazyBatchNorm1d(affine=False)])
def test_a_lazy_module_is_named(tmp_path, lazy):
    with pytest.raises(ValueError, match=r"0\.\w+ has no values yet; run the model"):
        tsx.save(nn.Sequential(lazy), tmp_path / "m")
