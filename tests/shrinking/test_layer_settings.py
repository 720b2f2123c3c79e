"""After `KeepLayers`, a saved folder loads as the model that was saved."""

import json

import pytest
import torch
import transformers

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers
from tests.sweep.tiny import output_of

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 64, "num_hidden_layers": 4, "initializer_range": 0.2}
TEXT |= {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
VISION = SIZES | {"num_hidden_layers": 4, "image_size": 16, "patch_size": 8}
WINDOWS = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}

# The architecture, its settings, the stack, the layers to keep, and whether a config can say that.
CASES = {
    "a list by layer": ("smollm3", TEXT, "layers", [0, 3], True),
    "a list of indices": (
        "qwen3_moe",
        EXPERTS | {"mlp_only_layers": [0, 1]},
        "layers",
        [0, 3],
        True,
    ),
    "a period": ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2}, "layers", [0, 2], False),
    "a scale": ("gpt2", TEXT | {"scale_attn_by_inverse_layer_idx": True}, "h", [0, 3], False),
    "an order": ("qwen2", TEXT | WINDOWS, "layers", [2, 1, 0, 3], False),
    "a config in a config": (
        "clip",
        {"text_config": TEXT, "vision_config": VISION},
        "vision_model.encoder.layers",
        [1, 2],
        True,
    ),
    "a stage": (
        "convnext",
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [3, 3], "layer_scale_init_value": 1.0},
        "stages.1.layers",
        [0, 2],
        True,
    ),
}


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_every_setting_that_goes_by_layer_is_kept(case, packs, tmp_path):
    kind, settings, stack, layers, is_described = CASES[case]
    config = transformers.AutoConfig.for_model(kind, **settings)
    model, fresh = (transformers.AutoModel.from_config(config).eval() for _ in range(2))
    inputs = {} if kind == "convnext" else {"input_ids": torch.randint(3, 64, (2, 9))}
    inputs |= {"pixel_values": torch.randn(2, 3, 16, 16)} if kind in ("clip", "convnext") else {}
    rules = [
        tsx.KeepLayers(f"{stack}$", layers),
        *[tsx.Quantize(r"\.\d+\..*(proj|pwconv1)$", 8)] * packs,
    ]
    expected = output_of(tsx.compress(model, rules).pack(), inputs)

    model.save_pretrained(tmp_path / "first")
    (loaded := type(model).from_pretrained(tmp_path / "first")).save_pretrained(tmp_path / "second")
    tsx.save(model, tmp_path / "file")
    again = type(model).from_pretrained(tmp_path / "second")
    for each in (loaded, again, tsx.load(fresh, tmp_path / "file")):
        assert torch.equal(output_of(each, inputs), expected)
    saved = json.loads((tmp_path / "first" / "config.json").read_bytes())
    assert ("quantization_config" not in saved) == (is_described and not packs)
