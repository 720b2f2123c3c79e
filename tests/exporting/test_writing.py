"""What `export` and its command do for any format: checks, destinations and atomic writes."""

import json
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import hub, models
from torchsparse_ext.cli import main
from torchsparse_ext.exporting import compressed_tensors
from torchsparse_ext.exporting.gguf import GgufExporter
from torchsparse_ext.exporting.onnx import OnnxExporter
from torchsparse_ext.exporting.pretrained import save_configs
from torchsparse_ext.exporting.writing import FORMATS

from .decoders import BLOCKS, RULES, VOCAB, decoder, packed
from .test_gguf import floats, read

pytestmark = pytest.mark.filterwarnings("ignore:.*Marlin")


@pytest.fixture
def folder(tmp_path):
    """A packed model's folder, as `compress` writes it."""
    import torchsparse_ext.integrations.transformers  # noqa: F401

    packed(decoder().bfloat16(), tmp_path / "packed").save_pretrained(tmp_path / "packed")
    return tmp_path / "packed"


@pytest.fixture
def model(folder):
    return type(decoder()).from_pretrained(folder)


@pytest.fixture
def untraced(monkeypatch):
    """Skip the seconds of tracing, in tests of where ONNX's files go."""

    def write(self, path):
        path.write_text("graph")
        save_configs(self.model, path.parent)

    monkeypatch.setattr(OnnxExporter, "__init__", OnnxExporter.__base__.__init__)
    monkeypatch.setattr(OnnxExporter, "write", write)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_that_no_format_holds_is_refused(format, tmp_path):
    def refuses(model, message):
        with pytest.raises(ValueError, match=message):
            tsx.export(model, tmp_path / "out", format)

    refuses(decoder(), "LlamaForCausalLM has no packed layer; call compress")
    compressor = tsx.compress(model := decoder(), RULES)
    refuses(model, "embed_tokens: it is still in training; call pack")
    refuses(compressor.pack().double(), r"embed_tokens \(and 15 more\): .* float64")
    refuses(model.to("meta"), "on the meta device")
    model = tsx.compress(decoder(), RULES).pack()
    model.lm_head.packed_weight.row_factors = torch.ones(VOCAB)  # as DeepSpeed's grid has
    refuses(model, "lm_head: .* factor for each row.* Quantize")
    assert not list(tmp_path.iterdir())


def test_wrong_arguments_are_refused(model, tmp_path):
    with pytest.raises(ValueError, match="'gptq'; choose from onnx, gguf, compressed-tensors"):
        tsx.export(model, tmp_path / "out", "gptq")
    with pytest.raises(ValueError, match="gguf is not traced, so it takes no example"):
        tsx.export(model, tmp_path / "out", "gguf", example=models.tokens())
    with pytest.raises(IsADirectoryError, match=r"name a file, such as model\.gguf"):
        tsx.export(model, tmp_path, "gguf")
    with pytest.raises(NotADirectoryError, match="onnx needs a folder"):
        tsx.export(model, tmp_path / "packed" / "config.json", "onnx")


@pytest.mark.parametrize("format", ["gguf", "compressed-tensors"])
def test_a_model_that_its_config_does_not_describe_is_refused(format, model, tmp_path):
    model.model.layers[1].mlp.adapter = nn.Linear(4, 4, bias=False)
    with pytest.raises(ValueError, match=r"mlp\.adapter\.weight: the model and its config"):
        tsx.export(model, tmp_path / "out", format)


@pytest.mark.parametrize(
    ("format", "package"),
    [("onnx", "onnxscript"), ("gguf", "gguf"), ("compressed-tensors", "transformers")],
)
def test_a_missing_extra_gets_its_install_command(format, package, model, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    message = f"Exporting to {format} needs {package}; run pip install '.[{format}]' in a clone"
    with pytest.raises(ImportError) as error:
        tsx.export(model, "out", format)
    assert main(["export", "folder", "--format", format, "--out", "out"]) == 1
    assert message in str(error.value) and message in capsys.readouterr().err


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("format", ["gguf", "compressed-tensors"])
def test_a_failed_write_leaves_the_earlier_export(format, failure, model, tmp_path, monkeypatch):
    def fail(*_):
        raise failure

    tsx.export(model, tmp_path / "out", format)
    before = contents(tmp_path)
    monkeypatch.setattr(GgufExporter, "_bytes", fail)
    monkeypatch.setattr(compressed_tensors, "_pack", fail)
    for path in (tmp_path / "out", tmp_path / "new" / "out"):
        with pytest.raises(type(failure), match=r"^$|out: could not be written, .*No space"):
            tsx.export(model, path, format)
    assert contents(tmp_path) == before


def test_no_other_model_is_replaced(model, folder, tmp_path, untraced):
    hub.publish(models.llama(), tmp_path / "original")
    for format in ("onnx", "compressed-tensors"):
        tsx.export(model, tmp_path / format, format)
        tsx.export(model, tmp_path / format, format)
    (tmp_path / "config.json").write_text("of some program")
    before = contents(tmp_path)
    for format, other in (("onnx", "compressed-tensors"), ("compressed-tensors", "onnx")):
        for out in (folder, tmp_path / "original", tmp_path / other, tmp_path):
            with pytest.raises(FileExistsError, match=r"holds another model, in (model|config)"):
                tsx.export(model, out, format)
    assert contents(tmp_path) == before


def test_a_single_file_changes_nothing_beside_it(model, folder, untraced):
    before = contents(folder)
    tsx.export(model, folder / "model.gguf", "gguf")
    assert "has a config or tokenizer already" in str(tsx.export(model, folder / "a.onnx", "onnx"))
    after = contents(folder)
    assert after.pop(folder / "model.gguf") and after.pop(folder / "a.onnx") and after == before
    tsx.export(model, folder.with_name("new") / "a.onnx", "onnx")
    assert (folder.with_name("new") / "tokenizer.json").exists()


def test_the_tokenizer_of_a_model_from_the_hub_is_fetched(model, folder, tmp_path, monkeypatch):
    def download(name, revision, allow_patterns):
        revisions.append(revision)
        assert name == "org/name" and not any(
            fnmatch("model.safetensors", p) for p in allow_patterns
        )
        return str(folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    model.name_or_path, model.config._commit_hash, revisions = "org/name", "c0ffee", []
    tsx.export(model, tmp_path / "model.gguf", "gguf")
    model.config.name_or_path = "org/name"  # as if the weights had come from there too
    tsx.export(model, tmp_path / "out", "compressed-tensors")
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == hub.CHAT_TEMPLATE
    assert revisions == [None, "c0ffee"]


def test_an_earlier_exports_tokenizer_goes_with_it(model, tmp_path):
    tsx.export(model, out := tmp_path / "out", "compressed-tensors")
    (out / "vocab.txt").write_text("of another tokenizer")
    (out / "README.md").write_text("mine")
    tsx.export(model, out, "compressed-tensors")
    assert not (out / "vocab.txt").exists() and (out / "README.md").read_text() == "mine"


@pytest.mark.parametrize("format", ["gguf", "compressed-tensors"])
def test_quantized_layers_are_never_decoded(format, tmp_path, monkeypatch):
    model = packed(decoder(), tmp_path / "source", [tsx.Quantize(BLOCKS, 4, group_size=32)])
    monkeypatch.delattr(type(model.model.layers[0].mlp.up_proj.packed_weight), "lookup")
    monkeypatch.delattr(tsx.formats.Matrix, "decode")
    with torch.inference_mode():
        assert len(tsx.export(torch.compile(model), tmp_path / "out", format).layers) == 14


@pytest.mark.parametrize("format", ["gguf", "compressed-tensors"])
def test_the_command_writes_what_the_function_does(format, model, folder, tmp_path, capsys):
    (ours := tmp_path / "function").mkdir()
    (its := tmp_path / "command").mkdir()
    summary = tsx.export(model, ours / "out", format)
    command = ["export", str(folder), "--format", format.upper(), "--out", str(its / "out")]
    assert main(command) == 0
    assert "model.layers.*.mlp.up_proj (x2)" in capsys.readouterr().out
    assert sorted(filter(None, contents(its).values())) == sorted(
        filter(None, contents(ours).values())
    )
    assert main(command) == 1
    assert "exists already; name another path, or add --overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["nbytes"], data["layers"][1]) == (summary.nbytes, vars(summary.layers[1]))


def test_the_command_says_what_is_wrong_with_its_folder(model, folder, tmp_path, capsys):
    hub.publish(models.llama(), tmp_path / "plain")
    hub.publish(models.llama(), tmp_path / "odd").joinpath("config.json").write_text("{}")
    tsx.export(model, tmp_path / "exported", "compressed-tensors")
    (folder / "model.safetensors").unlink()  # the model may have it mapped
    (folder / "model.safetensors").write_bytes(b"damaged")
    causes = {"plain": "run torchsparse-ext compress", ".": "not a folder with a config.json"}
    others = {"packed": "model.safetensors", "odd": "names no model", "exported": "exported"}
    for name, cause in (causes | others).items():
        capsys.readouterr()
        arguments = [str(tmp_path / name), "--format", "gguf", "--out", str(tmp_path / "out")]
        assert main(["export", *arguments]) == 1
        assert cause in (said := capsys.readouterr().err) and said.count("\n") == 1


def test_a_gguf_file_replaces_no_file_of_another_kind(model, folder, capsys):
    before, weights = contents(folder), folder / "model.safetensors"
    with pytest.raises(FileExistsError, match=r"model\.safetensors: is not a GGUF file"):
        tsx.export(model, weights, "gguf")
    command = ["export", str(folder), "--format", "gguf", "--out", str(weights), "--overwrite"]
    assert main(command) == 1 and "is not a GGUF file" in capsys.readouterr().err
    assert contents(folder) == before


@pytest.mark.parametrize("format", ["onnx", "compressed-tensors"])
def test_an_adapters_folder_is_another_models(format, model, tmp_path):
    (tmp_path / "adapter_model.safetensors").write_text("weights")
    with pytest.raises(FileExistsError, match="holds another model, in adapter_model"):
        tsx.export(model, tmp_path, format)


def test_a_single_file_is_never_absent_while_it_is_replaced(model, tmp_path, monkeypatch):
    def replace_and_look(self, target):
        replace(self, target)
        seen.append(file.exists())

    tsx.export(model, file := tmp_path / "model.gguf", "gguf")
    replace, seen = Path.replace, []
    monkeypatch.setattr(Path, "replace", replace_and_look)
    tsx.export(model, file, "gguf")
    assert seen == [True]


def test_a_write_to_a_packed_weight_is_exported_or_named_as_the_cause(tmp_path):
    model = packed(decoder(num_hidden_layers=1), tmp_path / "source")
    layer = model.model.layers[0].mlp.up_proj
    layer.weight.mul_(0.5)
    tsx.export(model, tmp_path / "model.gguf", "gguf")
    assert torch.equal(
        floats(read(tmp_path / "model.gguf")[1]["blk.0.ffn_up.weight"]), layer.weight
    )
    layer.weight.mul_(0.3)
    with pytest.raises(ValueError, match=r"up_proj: .* scaling it after pack\(\).*; unpack"):
        tsx.export(model, tmp_path / "model.gguf", "gguf")


def test_the_steps_that_a_refusal_names_get_an_adapter_exported(tmp_path):
    import peft

    model = packed(decoder(num_hidden_layers=1), tmp_path / "source")
    adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    for whole in (adapted, model):
        with pytest.raises(ValueError, match=r"unpack\(\) the model, merge it and compress"):
            tsx.export(whole, tmp_path / "model.gguf", "gguf")
    merged = tsx.compress(tsx.unpack(adapted).merge_and_unload(), RULES).pack()
    assert len(tsx.export(merged, tmp_path / "model.gguf", "gguf").layers) == 9


@pytest.mark.parametrize("format", ["gguf", "compressed-tensors"])
@pytest.mark.parametrize("change", [{"rope_theta": 1e4}, {"factor": 4.0}])
def test_rotary_settings_that_the_model_does_not_follow_are_refused(
    format, change, model, tmp_path
):
    model.config.rope_parameters |= change
    with pytest.raises(ValueError, match=r"model\.rotary_emb: its frequencies are not those"):
        tsx.export(model, tmp_path / "out", format)


@pytest.mark.parametrize("format", ["gguf", "compressed-tensors"])
def test_a_tokenizer_from_before_tokens_were_added_gets_a_warning(format, model, tmp_path):
    tsx.unpack(model).resize_token_embeddings(VOCAB + 8, mean_resizing=False)
    with pytest.warns(UserWarning, match="grown from 640 to 648, but the tokenizer comes from"):
        tsx.export(tsx.compress(model, RULES).pack(), tmp_path / "out", format)


def test_the_files_of_marians_and_whispers_tokenizers_come_along(model, folder, tmp_path):
    names = {"source.spm", "target.spm", "normalizer.json"}
    for name in names:
        (folder / name).write_text(name)
    tsx.export(model, out := tmp_path / "out", "compressed-tensors")
    assert names <= {path.name for path in out.iterdir()}
