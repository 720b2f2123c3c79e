"""Exported folders, loaded by Transformers through the compressed-tensors package."""

import json
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

import torchsparse_ext as tsx
from tests import models
from torchsparse_ext.exporting import compressed_tensors

from .decoders import BLOCKS, GRIDS, RULES, decoder, packed, tokens

pytest.importorskip("compressed_tensors", reason="needs Python 3.11 and compressed-tensors")
pytestmark = pytest.mark.filterwarnings("ignore:.*Marlin", "error:Transformers cannot load")


def export(model, folder):
    return tsx.export(model, folder, "compressed-tensors")


def schemes(folder):
    """Map each target to its bits, group size and symmetry."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return {
        target: tuple(group["weights"][key] for key in ("num_bits", "group_size", "symmetric"))
        for group in config["config_groups"].values()
        for target in group["targets"]
    }


@torch.no_grad()
def assert_loads_exactly(model, folder, inputs=None):
    inputs = tokens() if inputs is None else inputs
    loaded, problems = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    found, expected = loaded(inputs).logits, model(inputs).logits  # the first call decodes
    assert found.dtype == expected.dtype
    assert (found - expected).norm() < max(1e-5, 4 * torch.finfo(found.dtype).eps) * expected.norm()
    state = loaded.state_dict()
    for key, weight in tsx.unpack(model).state_dict().items():
        assert torch.equal(state[key], weight), key


def test_every_grid_loads_exactly(tmp_path):
    model = decoder("mistral", num_hidden_layers=len(GRIDS), hidden_size=40, intermediate_size=72)
    rules = [tsx.Prune("mlp", 0.5)]
    for index, options in enumerate(GRIDS.values()):
        rules.append(tsx.Quantize(rf"\.{index}\.mlp", group_size=32, **options))
        rules.append(tsx.Quantize(rf"\.{index}\.self_attn", group_size=None, **options))
    summary = export(packed(model, tmp_path / "source", rules), out := tmp_path / "out")
    found = {grid: schemes(out)[f"model.layers.{i}.mlp.up_proj"] for i, grid in enumerate(GRIDS)}
    assert found["int1"] == found["asymmetric3"] == found["full_range4"] == (4, 8, True)
    assert found["int5"] == found["asymmetric7"] == (8, 8, True)
    assert (found["asymmetric4"], found["asymmetric8"]) == ((4, 8, False), (8, 8, False))
    assert schemes(out)["model.layers.0.self_attn.q_proj"] == (4, None, True)
    saved = load_file(out / "model.safetensors")
    stored = sum(t.nbytes for key, t in saved.items() if "_proj" in key and "shape" not in key)
    assert stored == sum(layer.nbytes for layer in summary.layers)
    assert_loads_exactly(model, out)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3"])
def test_a_decoder_loads_exactly_with_its_tokenizer(family, dtype, tmp_path):
    model = packed(decoder(family).to(dtype), tmp_path / "source")
    summary = export(model, out := tmp_path / "out")
    assert (summary.layers[0].name, summary.layers[0].change) == ("model.embed_tokens", "decoded")
    assert ("lm_head" in schemes(out)) == (family == "llama")  # the others' are tied
    assert (out / "tokenizer.json").read_text() == (tmp_path / "source/tokenizer.json").read_text()
    assert not hasattr(model.config, "quantization_config")
    assert_loads_exactly(model, out)


def test_an_encoder_and_a_model_whose_checkpoints_have_other_names_load_exactly(tmp_path):
    model = models.one_shot(models.bert()).pack()
    export(model, tmp_path / "bert")
    assert_loads_exactly(model, tmp_path / "bert", models.tokens())

    model = tsx.compress(models.vit().eval(), [tsx.Quantize(BLOCKS, 4, group_size=16)]).pack()
    export(model, tmp_path / "vit")
    names = {"vit.layers.0.attention.q_proj", "vit.encoder.layer.0.attention.attention.query"}
    assert names <= schemes(tmp_path / "vit").keys()
    assert_loads_exactly(model, tmp_path / "vit", torch.randn(2, 3, 8, 8))


def test_a_head_that_was_untied_is_not_tied_again(tmp_path):
    model = decoder("qwen2")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    export(packed(model, tmp_path / "source"), tmp_path / "out")
    assert_loads_exactly(model, tmp_path / "out")


def test_layers_that_vllm_joins_share_a_scheme(tmp_path):
    rules = [
        tsx.Quantize("q_proj", 4, group_size=None),
        tsx.Quantize("k_proj", 4, group_size=32, symmetric=False),
        tsx.Quantize("v_proj", 6, group_size=64),
        tsx.Quantize("down_proj", 4, group_size=256),
    ]
    model = packed(decoder(intermediate_size=512), tmp_path / "source", rules)
    export(model, out := tmp_path / "out")
    found = schemes(out)
    assert {found[f"model.layers.0.self_attn.{x}_proj"] for x in "qkv"} == {(8, 32, True)}
    assert found["model.layers.0.mlp.down_proj"] == (4, 128, True)  # Marlin has no 256
    assert_loads_exactly(model, out)


def test_large_models_are_sharded_and_no_earlier_shard_stays(tmp_path, monkeypatch):
    model, out = packed(decoder(), tmp_path / "source"), tmp_path / "out"
    export(model, out)
    monkeypatch.setattr(compressed_tensors, "SHARD_BYTES", 40_000)
    export(model, out)
    assert len(list(out.glob("model-*-of-*"))) > 2 and not (out / "model.safetensors").exists()
    assert {path.stat().st_mode for path in out.iterdir()} == {(out / "config.json").stat().st_mode}
    assert_loads_exactly(model, out)


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (128, {"bits": 4, "group_size": 32}, None),
        (128, {"bits": 4, "group_size": 16}, "Marlin, takes groups of 32, .* not of 16"),
        (128, {"bits": 8, "symmetric": False}, "Marlin, takes no asymmetric 8-bit"),
        (96, {"bits": 4, "group_size": 32}, "Marlin, has tiles of 64 by 128"),
    ],
)
def test_a_layer_that_marlin_would_not_take_gets_a_warning(width, options, message, tmp_path):
    rules = [tsx.Quantize("down_proj", **options)]
    model = packed(decoder(intermediate_size=width), tmp_path / "source", rules)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        summary = export(model, tmp_path / "out")
    assert [str(warning.message) for warning in caught] == summary.notes
    assert len(caught) == bool(message)
    if message:
        with pytest.warns(match=rf"^model.layers.0.mlp.down_proj \(and 1 more\): .*{message}"):
            export(model, tmp_path / "out")


def tiny_in_float16():
    model = decoder()
    model.model.layers[1].mlp.down_proj.weight.data[5] *= 1e-4
    return model.half()


@pytest.mark.parametrize(
    ("build", "rules", "message"),
    [
        (
            models.gpt2,
            [tsx.Quantize("mlp", 4)],
            r"c_fc \(and 3 more\): .* this is a transposed linear",
        ),
        (models.vit, [tsx.Quantize(".", 4)], "projection: .* this is a conv2d layer; exclude it"),
        (decoder, [tsx.Prune(BLOCKS, 0.5)], "packs only quantized linear layers"),
        (decoder, [tsx.Quantize("[qv]_proj", 4)], "q_proj .* give Quantize all or none"),
        (tiny_in_float16, [tsx.Quantize("mlp", 8)], "1.mlp.down_proj: .* float16 scales.* row 5"),
        (models.mlp, [tsx.Quantize(".", 4)], "Sequential is not one"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(build, rules, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(tsx.compress(build(), rules).pack(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_shrunk_model_is_refused_until_its_config_has_the_new_size(tmp_path):
    rules = [tsx.Prune("up_proj", 1 / 3, pattern="rows"), *RULES]
    model = packed(decoder("mistral"), tmp_path / "source", rules)
    with pytest.raises(ValueError, match=r"gate_proj.weight .* is \[64, 64\], .* says \[96, 64\]"):
        export(model, tmp_path / "out")
    model.config.intermediate_size = 64
    export(model, tmp_path / "out")
    assert_loads_exactly(model, tmp_path / "out")


def test_a_model_with_fewer_blocks_loads_exactly(tmp_path):
    rules = [tsx.KeepLayers("model.layers", [0, 2]), *RULES]
    model = packed(decoder("qwen3", num_hidden_layers=3), tmp_path / "source", rules)
    export(model, tmp_path / "out")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").num_hidden_layers == 2
    assert_loads_exactly(model, tmp_path / "out")


def test_weights_that_a_loader_would_round_to_another_dtype_are_named(tmp_path):
    def mixed(rules):
        model = decoder(num_hidden_layers=1)
        model.model.layers.bfloat16()
        return packed(model, tmp_path / "source", rules)

    with pytest.raises(
        ValueError, match=r"embed_tokens \(and 1 more\): it is float32, .* bfloat16"
    ):
        export(mixed(RULES), tmp_path / "out")
    with pytest.warns(UserWarning, match=r"embed_tokens\.weight .* may convert it to bfloat16"):
        export(mixed(RULES[:1]), tmp_path / "out")
