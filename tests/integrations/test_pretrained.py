"""Packed and shrunk models through `save_pretrained` and `from_pretrained`."""

import copy
import json
import pickle
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.quantizers import HfQuantizer, auto

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers as integration
from tests import models
from tests.numerics import assert_outputs_close
from torchsparse_ext.checkpoint import read_contents
from torchsparse_ext.integrations import _internals
from torchsparse_ext.nn import PackedLayer


def tied_llama():
    return models.llama(tie_word_embeddings=True)


FAMILIES = {
    "bert": (models.bert, transformers.AutoModelForMaskedLM),
    "gpt2": (models.gpt2, transformers.AutoModelForCausalLM),
    "t5": (models.t5, transformers.AutoModelForSeq2SeqLM),
    "llama": (tied_llama, transformers.AutoModelForCausalLM),
    "vit": (models.vit, transformers.AutoModelForImageClassification),
}
EVERYTHING = [nn.Linear, nn.Embedding, nn.Conv2d, transformers.pytorch_utils.Conv1D]


@pytest.mark.parametrize("key", ["model.norm.weight", "model.embed_tokens.weight"])
def test_a_weight_that_the_folder_lacks_is_an_error(key, tmp_path):
    tsx.compress(tied_llama(), tsx.Quantize("layers", 4)).pack().save_pretrained(tmp_path)
    with safe_open(file := tmp_path / "model.safetensors", "pt") as saved:
        names, metadata = set(saved.keys()) - {key}, saved.metadata()
        tensors = {name: saved.get_tensor(name).clone() for name in names}
    save_file(tensors, file, metadata)
    with pytest.raises(ValueError, match=key):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def packed(model, *more):
    targets = [cls for cls in EVERYTHING if any(isinstance(m, cls) for m in model.modules())]
    rules = [tsx.Prune(targets, 0.5), tsx.Quantize(targets, 4, group_size=16), *more]
    return tsx.compress(model.eval(), rules).pack()


def output(model):
    ids = models.tokens()
    inputs = {"input_ids": ids} | (
        {"decoder_input_ids": ids} if "T5" in type(model).__name__ else {}
    )
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.linspace(-1, 1, 384).view(2, 3, 8, 8)}
    with torch.no_grad():
        return model(**inputs)[0]


def assert_same_model(actual, expected):
    assert [type(m) for m in actual.modules()] == [type(m) for m in expected.modules()]
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert tsx.report(actual) == tsx.report(expected)
    assert_outputs_close(output(actual), output(expected))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    packed(tied_llama()).save_pretrained(tmp_path / "llama", max_shard_size="4KB")
    return tmp_path / "llama"


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.fixture
def not_imported(monkeypatch):
    """Undo what importing the integration does."""
    plain = transformers.PreTrainedModel.save_pretrained.__wrapped__
    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", plain)
    monkeypatch.delitem(sys.modules, integration.__name__)
    monkeypatch.delitem(auto.AUTO_QUANTIZER_MAPPING, "torchsparse_ext")
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "torchsparse_ext")
    return monkeypatch


@pytest.mark.parametrize("shard", ["1GB", "4KB"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_model_comes_back_packed(family, shard, tmp_path):
    build, auto_class = FAMILIES[family]
    model = packed(build())
    config = model.config.to_dict().keys()
    model.save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / "model.safetensors").exists() == (shard == "1GB")
    assert model.config.to_dict().keys() == config and not hasattr(model, "hf_quantizer")

    loaded, info = auto_class.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert_same_model(loaded, model)
    assert not any(tensor.is_meta for tensor in (*loaded.parameters(), *loaded.buffers()))
    loaded.tie_weights()
    if model.can_generate():
        options = {"max_new_tokens": 4, "do_sample": False}
        prompt = models.tokens()[1:]
        assert torch.equal(loaded.generate(prompt, **options), model.generate(prompt, **options))

    loaded.save_pretrained(tmp_path / "again")
    assert_same_model(auto_class.from_pretrained(tmp_path / "again"), model)
    assert_same_model(tsx.load(build().eval(), tmp_path), model)


def test_loading_makes_no_dense_weight(tmp_path):
    class Watch(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if torch.is_tensor(result) and result.is_floating_point() and not result.is_meta:
                self.largest = max(self.largest, result.numel())
            return result

    packed(tied_llama()).save_pretrained(tmp_path)
    with Watch() as watch:
        load(tmp_path)
    assert 0 < watch.largest < 32 * 32


def test_a_pipeline_runs_from_the_folder(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(56))]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    tokenizer.save_pretrained(tmp_path)
    (model := packed(models.bert())).save_pretrained(tmp_path)
    pipeline = transformers.pipeline("fill-mask", tmp_path.as_posix(), device="cpu")
    assert isinstance(pipeline.model.get_output_embeddings(), PackedLayer)
    expected = model(**tokenizer("w1 [MASK] w3", return_tensors="pt")).logits[0, 2].argmax()
    assert pipeline("w1 [MASK] w3")[0]["token"] == expected


@pytest.mark.parametrize("finish", ["pack", "finalize"])
def test_a_shrunk_and_shallower_model_comes_back(finish, tmp_path):
    rules = [
        tsx.KeepLayers(r"encoder\.layer$", [0, 2]),
        tsx.Prune(r"intermediate\.dense", 0.5, pattern="rows"),
        tsx.Prune(r"attention\.output\.dense", 0.5, pattern="heads"),
        tsx.Quantize(r"\.layer\.", 8, group_size=16),
        *[tsx.QuantizeActivations(r"\.layer\.")] * (finish == "pack"),
    ]
    compressor = tsx.compress(models.bert(num_hidden_layers=3).eval(), rules)
    model = compressor.pack() if finish == "pack" else compressor.finalize(shrink=True)
    model.save_pretrained(tmp_path)
    assert_same_model(transformers.AutoModelForMaskedLM.from_pretrained(tmp_path), model)
    assert_outputs_close(
        output(transformers.AutoModel.from_pretrained(tmp_path)), output(model.bert)
    )


def test_heads_come_and_go_as_with_a_dense_model(tmp_path):
    model = packed(tied_llama())
    model.save_pretrained(tmp_path / "whole")
    model.model.save_pretrained(tmp_path / "base")
    assert_same_model(transformers.AutoModel.from_pretrained(tmp_path / "whole"), model.model)
    assert_same_model(load(tmp_path / "base"), model)
    classifier, info = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "whole", output_loading_info=True
    )
    assert set(info["missing_keys"]) == {"score.weight"}
    assert_same_model(classifier.model, model.model)


def test_a_tie_that_the_config_does_not_know_keeps_its_values(tmp_path):
    model = models.llama()
    model.lm_head.weight = model.model.embed_tokens.weight
    tsx.compress(model.eval(), [tsx.Quantize("layers", 4)]).pack().save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path).lm_head.weight, model.lm_head.weight)


def test_dtype_and_device_are_the_callers(folder, tmp_path):
    expected = load(folder).to(torch.bfloat16)
    loaded = transformers.AutoModel.from_pretrained(folder, dtype="bfloat16", device_map="auto")
    torch.testing.assert_close(loaded.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    assert output(loaded.float()).dtype == torch.float32

    packed(models.t5()).save_pretrained(tmp_path / "t5")
    t5 = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "t5", dtype=torch.float16)
    block = t5.encoder.block[0].layer[1].DenseReluDense
    assert (block.wi.weight.dtype, block.wo.weight.dtype) == (torch.float16, torch.float32)


def test_the_options_of_save_pretrained_hold(tmp_path):
    model = packed(tied_llama())
    model.save_pretrained(tmp_path / "other", is_main_process=False)
    assert not files(tmp_path / "other")
    model.save_pretrained(tmp_path, state_dict=model.state_dict(), variant="small")
    assert_same_model(load(tmp_path, variant="small"), model)
    with pytest.raises(ValueError, match="lacks its packed weight"):
        model.save_pretrained(tmp_path, state_dict={})
    with pytest.raises(ValueError, match=r"call push_to_hub\(\)"):
        model.save_pretrained(tmp_path, push_to_hub=True)
    with pytest.raises(NotADirectoryError):
        model.save_pretrained(tmp_path / "config.json")


def test_saving_over_a_model_leaves_none_of_its_weights(tmp_path):
    tied_llama().save_pretrained(tmp_path)
    for shard in ("4KB", "8KB", "1GB"):
        (model := packed(tied_llama())).save_pretrained(tmp_path, max_shard_size=shard)
        assert_same_model(load(tmp_path), model)
    assert files(tmp_path).keys() == {"config.json", "generation_config.json", "model.safetensors"}


def test_new_files_follow_the_umask_and_replaced_ones_keep_their_mode(folder, tmp_path):
    (tmp_path / "any").touch()
    assert {path.stat().st_mode for path in folder.iterdir()} == {(tmp_path / "any").stat().st_mode}
    (shard := min(folder.glob("*.safetensors"))).chmod(0o400)
    packed(tied_llama()).save_pretrained(folder, max_shard_size="4KB")
    assert shard.stat().st_mode & 0o777 == 0o400


def test_a_failed_save_leaves_the_folder_as_it_was(folder, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError("No space left on device")

    before, model = files(folder), packed(models.gpt2())
    monkeypatch.setattr(transformers.GenerationConfig, "save_pretrained", fail)
    with pytest.raises(OSError, match="llama: could not be written: No space"):
        model.save_pretrained(folder)
    assert files(folder) == before and not hasattr(model, "hf_quantizer")


def test_a_dense_model_built_from_the_folders_config_is_saved_as_dense(folder, tmp_path):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path / "dense")
    assert_same_model(load(tmp_path / "dense"), model)


def test_without_the_import_saving_is_refused_until_it_comes(not_imported, tmp_path):
    model = packed(models.bert())
    tsx.save(model, tmp_path / "file")
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for each in (model, model.bert, *copies, tsx.load(models.bert(), tmp_path / "file")):
        with pytest.raises(RuntimeError, match=f"import {integration.__name__}"):
            each.save_pretrained(tmp_path / "folder")
    assert not (tmp_path / "folder").exists()

    not_imported.undo()
    nn.init.ones_(copies[0].cls.predictions.bias)
    copies[0].save_pretrained(tmp_path / "folder")
    assert_same_model(type(model).from_pretrained(tmp_path / "folder"), copies[0])


@pytest.mark.parametrize("options", [{}, {"ignore_mismatched_sizes": True}])
def test_without_the_import_loading_is_refused(folder, not_imported, options):
    with pytest.raises(ValueError, match=f"import {integration.__name__}"):
        load(folder, **options)


def test_loading_needs_no_patch_and_takes_the_folders_config(folder):
    assert not hasattr(transformers.PreTrainedConfig.from_dict, "__wrapped__")
    config = transformers.AutoConfig.from_pretrained(folder)
    model = load(folder, config=config)
    assert_same_model(model, load(folder))
    assert not {"quantization_config", "transformers_weights"} & model.config.to_dict().keys()
    assert not hasattr(model, "hf_quantizer") and not getattr(model, "is_quantized", False)


def test_a_release_without_a_hook_is_refused_by_name(folder, tmp_path, monkeypatch):
    model = load(folder)
    for name in ("update_tp_plan", "update_attn_implementation", "get_state_dict_and_metadata"):
        monkeypatch.delattr(HfQuantizer, name, raising=False)
    with pytest.raises(RuntimeError, match=r"has no HfQuantizer\.update_attn_implementation"):
        load(folder)
    with pytest.raises(RuntimeError, match=r"has no HfQuantizer\.get_state_dict_and_metadata"):
        model.save_pretrained(tmp_path / "new")
    assert not (tmp_path / "new").exists()
    tied_llama().save_pretrained(tmp_path / "dense")
    assert not hasattr(load(tmp_path / "dense").lm_head, "packed_weight")


def test_a_release_without_a_private_name_falls_back_or_is_refused():
    model = SimpleNamespace()
    with pytest.raises(RuntimeError, match=r"transformers has no .*_get_dtype_plan"):
        _internals.dtype_plan(model, torch.float16)
    assert _internals.ignore_in_report(model, missing=["bias"]) == {} == vars(model)
    assert not _internals.saves_only_adapter(model)
    assert _internals.saves_only_adapter(SimpleNamespace(peft_config={"default": None}))


def test_a_model_that_does_not_fit_the_folder_is_refused(folder):
    with pytest.raises(ValueError, match=r"llama: .*gate_proj: the saved weight is 48 x 32"):
        load(folder, intermediate_size=40)
    ours, theirs = r"norm.weight is \[32\] in the folder and \[16\]", "ignore_mismatched_sizes"
    with pytest.raises((ValueError, RuntimeError), match=f"{ours}|{theirs}"):  # either may refuse
        load(folder, hidden_size=16)
    with pytest.raises(ValueError, match=r"compressed in the file, but .* is float64, not float32"):
        load(folder, dtype=torch.float64)
    with pytest.raises(ValueError, match="cannot be offloaded"):
        load(folder, device_map={"model": "cpu", "lm_head": "disk"})
    config = models.gpt2().config
    config.quantization_config = {"quant_method": "torchsparse_ext"}
    with pytest.raises(ValueError, match=r"the model has no .*, and the folder no transformer.h.0"):
        transformers.GPT2LMHeadModel.from_pretrained(folder, config=config)


def test_a_model_partly_in_training_opens_only_with_load(tmp_path):
    model = tsx.compress(tied_llama().eval(), [tsx.Quantize("mlp", 4)]).pack()
    tsx.compress(model, [tsx.Prune("self_attn", 0.5)])
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"in training.*torchsparse_ext\.load"):
        load(tmp_path)
    assert_same_model(tsx.load(tied_llama().eval(), tmp_path), model)


@pytest.mark.parametrize("read", [load, read_contents])
def test_a_damaged_folder_is_refused(read, folder, tmp_path):
    shard = sorted(folder.glob("*.safetensors"))[-1]
    tsx.save(tsx.compress(models.mlp(), [tsx.Prune("0", 0.5)]).pack(), tmp_path / "other")
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        read(folder)
    shutil.copy(tmp_path / "other", shard)
    with pytest.raises(ValueError, match="shards of different models"):
        read(folder)
    shard.unlink()
    with pytest.raises(OSError, match=shard.name):
        read(folder)


def test_a_folder_and_a_file_hold_the_same(folder, tmp_path):
    model = load(folder)
    tsx.save(model, tmp_path / "file")
    sharded, single = read_contents(folder), read_contents(tmp_path / "file")
    assert sharded.manifest == single.manifest
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert {key: t.file.name for key, t in sharded.tensors.items()} == index["weight_map"]
    state = model.state_dict()
    for contents in (sharded, single):
        assert contents.tensors["model.norm.weight"].dtype == "F32"
        for key, tensor in contents.tensors.items():
            assert (tensor.shape, tensor.nbytes) == (state[key].shape, state[key].nbytes)

    (folder / "model.safetensors.index.json").write_text("[]")
    with pytest.raises(ValueError, match=r"index\.json is damaged"):
        read_contents(folder)
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        read_contents(tmp_path)


def test_empty_tensors_and_more_shards_than_stay_open_come_back(tmp_path):
    model = models.llama(num_hidden_layers=4).eval()
    nn.init.zeros_(model.lm_head.weight)
    tsx.compress(model, [tsx.Prune(nn.Linear, 0.5), tsx.Quantize("layers", 4)]).pack()
    model.save_pretrained(tmp_path, max_shard_size=1)
    contents = read_contents(tmp_path)
    assert len(contents.stamps) > 64 and contents.tensors["lm_head.weight_values"].nbytes == 0
    assert_same_model(load(tmp_path), model)
    assert_same_model(tsx.load(models.llama(num_hidden_layers=4).eval(), tmp_path), model)
