"""Exported graphs in ONNX Runtime, on other shapes than they were traced on."""

import json
from collections import Counter

import onnx
import pytest
import torch
import transformers
from torch import nn

import torchsparse_ext as tsx
from tests import hub, models
from torchsparse_ext.backends.reference.fake_quantize import round_scale_up, round_tokens
from torchsparse_ext.exporting.onnx import exporter, inputs, rounding
from torchsparse_ext.formats import GridParams

from . import onnx_models
from .decoders import GRIDS
from .onnx_models import run


def operators(file):
    return Counter(node.op_type for node in onnx.load(file).graph.node)


def attributes(file, operator, name):
    nodes = [node for node in onnx.load(file).graph.node if node.op_type == operator]
    return {node.input[1]: onnx.helper.get_node_attr_value(node, name) for node in nodes}


def test_every_grid_gives_the_packed_weight_exactly_in_each_operator(tmp_path):
    model, file = onnx_models.every_grid(GRIDS), tmp_path / "model.onnx"
    summary = tsx.export(model, file, "onnx", example=onnx_models.example())
    onnx.checker.check_model(file, full_check=True)
    outputs = run(file, **onnx_models.unit_inputs())
    assert list(outputs) == list(model.layers)
    for name, layer in model.layers.items():
        assert torch.equal(onnx_models.weight_from(name, outputs[name]), layer.weight.flatten(1))

    counts = operators(file)
    assert {counts[op] for op in ("MatMulNBits", "GatherBlockQuantized", "DequantizeLinear")} == {
        len(GRIDS)
    }
    stored = sum(len(tensor.raw_data) for tensor in onnx.load(file).graph.initializer)
    assert 0 <= stored - sum(layer.nbytes for layer in summary.layers) < 200
    assert summary.nbytes == file.stat().st_size and "save no space" in str(summary)
    changes = {layer.name.removeprefix("layers."): layer.change for layer in summary.layers}
    assert (
        changes["linear_int5_32"] == "widened to 8 bits"
        and changes["conv_int4_None"] == "zeros stored"
    )
    assert changes["linear_int8_None"] == "split into groups of 16, zeros stored"
    assert __file__.encode().rpartition(b"/")[0] not in file.read_bytes()


@torch.no_grad()
def test_a_language_model_needs_no_example_and_gets_its_tokenizer(tmp_path):
    source = hub.publish(
        models.llama(tie_word_embeddings=True, num_hidden_layers=1), tmp_path / "a"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    rules = [tsx.Quantize("layers", 4, group_size=16), tsx.Quantize("embed", 8, group_size=None)]
    model, out = tsx.compress(model, rules).pack().train(), tmp_path / "new" / "out"
    before, fused = models.Snapshot(model), tsx.report(model).blocks
    summary = tsx.export(model, out, "onnx")
    before.assert_unchanged()
    assert model.training and tsx.report(model).blocks == fused

    assert "input_ids [batch, length], attention_mask [batch, length]" in str(summary)
    assert summary.layers[0].exported_as == "GatherBlockQuantized + MatMulNBits"
    tables = [t for t in onnx.load(out / "model.onnx").graph.initializer if models.VOCAB in t.dims]
    assert [t.data_type for t in tables].count(onnx.TensorProto.UINT8) == 1  # the head shares it
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert json.loads((out / "config.json").read_text())["dtype"] == "float32"
    model = model.eval().float()
    for ids in (models.tokens().flip(1), models.tokens()[1:2, :1], models.tokens().repeat(1, 30)):
        call = {"input_ids": ids, "attention_mask": (ids > 0).long()}
        found, is_token = run(out / "model.onnx", **call)["logits"], ids > 0
        torch.testing.assert_close(found[is_token], model(**call).logits[is_token])


@torch.no_grad()
def test_an_encoder_decoder_takes_two_lengths(tmp_path):
    model = tsx.compress(models.t5(num_layers=1).eval(), [tsx.Quantize(".", 4)]).pack()
    tsx.export(model, tmp_path, "onnx")
    ids = models.tokens()
    call = {"input_ids": ids, "attention_mask": (ids > 0).long(), "decoder_input_ids": ids[:, :3]}
    found = run(tmp_path / "model.onnx", **call)["logits"]
    torch.testing.assert_close(found, model(**call).logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (models.bert, ["input_ids", "attention_mask", "token_type_ids"]),
        (hub.distilbert, ["input_ids", "attention_mask"]),
        (models.vit, ["pixel_values"]),
        (models.resnet, ["pixel_values"]),
    ],
)
def test_the_inputs_that_are_made_up_fit_the_model(build, names):
    _, call = inputs.example_call(model := build().eval(), None)
    assert inputs.input_names(model, [], call) == names and model(**call).logits.isfinite().all()


class Odd(nn.Module):
    """Has GPT-2's layer, torch's attention, pruned floats, and a weight that it reads itself."""

    def __init__(self):
        super().__init__()
        self.table, self.pruned = nn.Embedding(12, 32), nn.Linear(32, 32)
        self.transposed = transformers.pytorch_utils.Conv1D(32, 32)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)

    def forward(self, ids, pair, scale=1):
        x = self.transposed(self.table(ids) + self.table.weight.mean(0)) * scale + pair[0]
        return self.attention(x, x, x)[0], [self.pruned(x * pair[1])]


@torch.no_grad()
def test_any_use_of_a_weight_is_exported_and_large_weights_go_beside_the_graph(
    tmp_path, monkeypatch
):
    rules = [tsx.Quantize("table|transposed|attention", 4, group_size=16), tsx.Prune("pruned", 0.5)]
    model, file = tsx.compress(Odd().eval(), rules).pack(), tmp_path / "net.onnx"
    monkeypatch.setattr(exporter, "MOST_INLINE_BYTES", 1000)
    shared = torch.randn(2, 3, 32)
    tsx.export(model, file, "onnx", example=(torch.ones(2, 3).long(), (shared, shared), 3))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.onnx", "net.onnx.data"]
    assert operators(file)["MatMulNBits"] == 3
    ids, pair = torch.randint(12, (5, 4)), torch.randn(2, 5, 4, 32).unbind()
    found, expected = run(file, ids=ids, pair_0=pair[0], pair_1=pair[1]), model(ids, pair, 3)
    torch.testing.assert_close(found, {"output_0": expected[0], "output_1_0": expected[1][0]})


@torch.no_grad()
def test_inputs_are_rounded_only_where_the_recipe_did(tmp_path):
    names = ("plain", "int8", "int4", "static")
    layers = {name: nn.Linear(onnx_models.COLS, 8) for name in names}
    layers["conv"] = nn.Conv2d(onnx_models.COLS // 4, 4, 2)
    rules = [
        tsx.Quantize(".", 4, group_size=32),
        tsx.QuantizeActivations("int8"),
        tsx.QuantizeActivations("int4|conv", 4, symmetric=False),
        tsx.QuantizeActivations("static", static=True),
    ]
    compressor = tsx.compress(onnx_models.SideBySide(layers).eval(), rules)
    compressor.calibrate([call := onnx_models.example()])
    (file := tmp_path / "model.onnx").with_suffix(".onnx.data").write_text("an earlier export's")
    tsx.export(model := compressor.pack(), file, "onnx", example=call)
    levels = attributes(file, "MatMulNBits", "accuracy_level")
    assert [levels[f"layers.{name}.weight_codes"] for name in names] == [0, 4, 0, 0]
    assert list(tmp_path.iterdir()) == [file]

    call |= {"x": 3 * torch.randn(3, 5, onnx_models.COLS), "image": torch.randn(2, 18, 4, 5)}
    found, expected = run(file, **call), model(**call)
    torch.testing.assert_close(found.pop("int8"), expected.pop("int8"), rtol=0, atol=0.08)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [3, 4, 7])
def test_the_graphs_rounding_is_the_references(bits, symmetric):
    x = torch.randn(500, 40) * torch.logspace(-6, 6, 500)[:, None]
    x[0], x[1] = 0, x[1].abs()
    for grid in (GridParams(bits, symmetric), GridParams(bits, symmetric, 0.25, 2 ** (bits - 1))):
        assert torch.equal(rounding.round_tokens(x, grid), round_tokens(x, grid))


def test_the_graph_rounds_every_scale_up_to_bfloat16():
    scales = torch.arange(1 << 23, dtype=torch.int32).add(127 << 23).view(torch.float32)
    assert torch.equal(rounding._round_up_to_bfloat16(scales), round_scale_up(scales))


class Branching(nn.Sequential):
    def forward(self, x):
        return self[0](x) if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("cls", "rule", "message"),
    [
        (nn.Sequential, tsx.Quantize("0", 4, group_size=8), "^0: .* groups of 8; .*group_size=32"),
        (nn.Sequential, tsx.QuantizeActivations("0", 2), "^0: ONNX cannot round its input"),
        (Branching, tsx.Quantize("0", 4), "torch.onnx cannot export this Branching"),
    ],
)
def test_what_onnx_cannot_hold_is_refused_and_the_model_stays(cls, rule, message, tmp_path):
    model = tsx.compress(cls(nn.Linear(32, 8)), [rule, tsx.Prune("0", 0.5)]).pack()
    before = models.Snapshot(model)
    with pytest.raises(ValueError, match=message):
        tsx.export(model, tmp_path / "model.onnx", "onnx", example=torch.ones(2, 32))
    before.assert_unchanged()
    assert not list(tmp_path.iterdir())


def test_a_model_of_ones_own_needs_an_example(tmp_path):
    model = tsx.compress(models.mlp(), [tsx.Quantize(".", 4)]).pack()
    with pytest.raises(ValueError, match="Sequential on an input; pass one batch as `example`"):
        tsx.export(model, tmp_path, "onnx")


class Choosy(nn.Sequential):
    def forward(self, x):
        rows = torch.stack([self[0](x[index]) for index in range(len(x))])
        return rows if x.shape[1] <= 9 else -rows


def test_sizes_that_the_models_code_limits_are_named(tmp_path):
    model = tsx.compress(Choosy(nn.Linear(32, 8)), [tsx.Quantize("0", 4)]).pack()
    with pytest.warns(UserWarning, match="x: .* the graph takes only 2"):
        summary = tsx.export(model, tmp_path / "model.onnx", "onnx", example=torch.ones(2, 4, 32))
    assert "x [2, x_1, 32]" in str(summary) and "the model for x_1 up to 9" in str(summary)
