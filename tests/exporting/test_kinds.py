"""Every kind of layer is exported exactly, or refused by name."""

import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import torchsparse_ext as tsx
from tests.nn import test_subclasses as subclasses
from torchsparse_ext.nn.kind import KINDS

from .decoders import BLOCKS, decoder, packed, tokens
from .onnx_models import run
from .test_compressed_tensors import assert_loads_exactly

pytestmark = pytest.mark.filterwarnings("ignore:.*(Marlin|stays dense)")


def experts(model_type, name, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_local_experts": 3}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **options)
    package = getattr(transformers.models, model_type.removesuffix("_text"))
    module = getattr(getattr(package, f"modeling_{model_type.removesuffix('_text')}"), name)(config)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)
    return module


class AllKinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.scaled, self.positions = subclasses.Scaled(20, 32), subclasses.Positions(20, 32)
        self.linear = nn.Sequential(subclasses.Transposing(32, 32), subclasses.Doubling(32, 32))
        self.normalizing = subclasses.Normalizing(32, 32)
        self.conv1d = nn.utils.parametrizations.weight_norm(nn.Conv1d(32, 8, 3, padding=1))
        self.causal, self.conv3d = subclasses.Causal(32, 8, 3), nn.Conv3d(32, 4, 1)
        self.stacked = experts("mixtral", "MixtralExperts")
        self.biased = experts("gpt_oss", "GptOssExperts")
        self.copied = experts("llama4_text", "Llama4TextExperts")

    def forward(self, ids):
        x = self.normalizing(self.linear(self.scaled(ids)))
        rows, channels = x.flatten(0, 1), x.mT
        shares, chosen = rows[:, :3].softmax(1).topk(2)
        return {
            "positions": self.positions(ids),
            "conv1d": self.conv1d(channels),
            "causal": self.causal(channels),
            "conv3d": self.conv3d(channels[..., None, None]),
            "stacked": self.stacked(rows, chosen, shares),
            "biased": self.biased(rows, chosen, shares),
            "copied": self.copied(rows.repeat(3, 1)),
        }


@torch.no_grad()
def test_onnx_holds_every_kind(tmp_path):
    rules = [
        tsx.Quantize(".", 4, group_size=16, exclude="biased.down|copied.down"),
        tsx.Prune("copied.down", 0.5),
        tsx.QuantizeActivations("stacked.down|causal", 5),
    ]
    model, file = tsx.compress(AllKinds().eval(), rules).pack(), tmp_path / "model.onnx"
    kinds = {module.kind.name for module in model.modules() if hasattr(module, "packed_weight")}
    built_in = {name for name, kind in KINDS.items() if "torchsparse_ext" in kind.__module__}
    refused = {"grouped_linear", "transposed_grouped_linear"}
    assert built_in - kinds - refused == {"conv2d", "transposed_linear"}  # see test_onnx.py
    summary = tsx.export(model, file, "onnx", example=torch.randint(20, (2, 5)))
    found = {layer.name: layer.exported_as for layer in summary.layers}
    assert found["stacked.down_proj_layer"] == found["linear.0"] == "MatMulNBits"
    assert found["scaled"] == "GatherBlockQuantized" and found["conv1d"] == "DequantizeLinear"
    assert "stacked.down_proj_layer.2.weight_codes" in {
        t.name for t in onnx.load(file).graph.initializer
    }
    for ids in (torch.randint(20, (3, 7)), torch.randint(20, (1, 1))):  # an expert gets no token
        torch.testing.assert_close(run(file, ids=ids), model(ids), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe"])
def test_compressed_tensors_holds_experts(family, tmp_path):
    rules = [tsx.Quantize("self_attn", 8, group_size=None), tsx.Quantize(r"\.experts", 4)]
    model = packed(decoder(family), tmp_path / "source", rules)
    summary = tsx.export(model, tmp_path / "out", "compressed-tensors")
    assert {layer.exported_as for layer in summary.layers if "experts" in layer.name} == {"W4A16"}
    assert_loads_exactly(model, tmp_path / "out")


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (tsx.Quantize("experts", 4, symmetric=False), "gate_up_proj_layer .* no zero points"),
        (tsx.Quantize(r"0\.mlp\.experts", 4), "gate_up_proj_layer: .* all or none"),
    ],
)
def test_experts_that_transformers_would_misread_are_refused(rule, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tsx.export(
            packed(decoder("mixtral"), tmp_path, [rule]), tmp_path / "a", "compressed-tensors"
        )


def test_experts_that_a_checkpoint_keeps_stacked_are_refused(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_local_experts": 4, "vocab_size": 32}
    config = transformers.GptOssConfig(num_hidden_layers=1, num_attention_heads=8, **sizes)
    model = tsx.compress(transformers.GptOssForCausalLM(config), [tsx.Quantize("experts", 4)])
    with pytest.raises(ValueError, match=r"gate_up_proj_layer .* another arrangement"):
        tsx.export(model.pack(), tmp_path, "compressed-tensors")


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("onnx", "input_linear .* takes each expert's count of tokens"),
        ("compressed-tensors", "input_linear .* this is a grouped linear layer"),
        ("gguf", "JetMoeForCausalLM cannot be exported"),
    ],
)
def test_experts_that_are_called_with_counts_are_refused(format, message, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "kv_channels": 8, "vocab_size": 32}
    config = transformers.JetMoeConfig(num_hidden_layers=1, num_key_value_heads=2, **sizes)
    model = tsx.compress(transformers.JetMoeForCausalLM(config), [tsx.Quantize("put_linear", 4)])
    with pytest.raises(ValueError, match=message):
        tsx.export(model.pack(), tmp_path / "out", format)


@pytest.mark.parametrize("format", ["gguf", "compressed-tensors"])
def test_a_subclass_that_the_config_would_not_build_is_refused(format, tmp_path):
    model = decoder("mistral")
    model.model.layers[1].mlp.up_proj = subclasses.Doubling(64, 96, bias=False)
    model = packed(model, tmp_path / "source")
    assert model(tokens()).logits.isfinite().all()
    with pytest.raises(ValueError, match=r"layers.1.mlp.up_proj: it is a Doubling, .* says Linear"):
        tsx.export(model, tmp_path / "out", format)


def test_a_subclass_of_the_models_own_is_packed_although_transformers_fails_on_it(tmp_path):
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
    model = transformers.FalconForCausalLM(transformers.FalconConfig(**sizes))
    model = tsx.compress(model, [tsx.Quantize(r"\.h\.", 4)]).pack()
    with pytest.warns(UserWarning, match="Transformers cannot load a FalconForCausalLM"):
        tsx.export(model, tmp_path, "compressed-tensors")
    saved, name = load_file(tmp_path / "model.safetensors"), "transformer.h.0.mlp.dense_h_to_4h"
    levels = unpack_from_int32(saved[f"{name}.weight_packed"], 4, saved[f"{name}.weight_shape"])
    assert torch.equal(levels * saved[f"{name}.weight_scale"], model.get_submodule(name).weight)


@pytest.mark.parametrize(
    ("targets", "message"),
    [("pos_conv", "pos_conv_embed.conv: .* weight normalization"), ("extractor", "conv1d layer")],
)
def test_compressed_tensors_refuses_convolutions(targets, message, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(conv_dim=[16] * 7, **sizes))
    model = tsx.compress(model, [tsx.Quantize([targets, BLOCKS + "attention"], 4)]).pack()
    with pytest.raises(ValueError, match=message):
        tsx.export(model, tmp_path, "compressed-tensors")
