"""Exported graphs in OpenVINO."""

import torch

import torchsparse_ext as tsx
from tests import models
from tests.exporting import onnx_models
from tests.exporting.decoders import GRIDS, RULES

# By default it computes in bfloat16 where it can, and rounds the inputs of quantized layers.
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}


def run(file, **inputs):
    import openvino

    compiled = openvino.Core().compile_model(file, "CPU", EXACT | {"INFERENCE_NUM_THREADS": 1})
    results = compiled({name: tensor.numpy() for name, tensor in inputs.items()})
    return [torch.tensor(results[output]) for output in compiled.outputs]


def test_every_grid_gives_the_packed_weight_exactly_in_each_operator(tmp_path):
    model, file = onnx_models.every_grid(GRIDS), tmp_path / "model.onnx"
    tsx.export(model, file, "onnx", example=onnx_models.example())
    outputs = run(file, **onnx_models.unit_inputs())
    for (name, layer), output in zip(model.layers.items(), outputs, strict=True):
        assert torch.equal(onnx_models.weight_from(name, output), layer.weight.flatten(1)), name


@torch.no_grad()
def test_a_language_model_gives_our_logits(tmp_path):
    model = tsx.compress(models.llama(tie_word_embeddings=True).eval(), RULES).pack()
    tsx.export(model, tmp_path, "onnx")
    call = {"input_ids": (ids := models.tokens()), "attention_mask": (ids > 0).long()}
    torch.testing.assert_close(run(tmp_path / "model.onnx", **call)[0], model(**call).logits)
