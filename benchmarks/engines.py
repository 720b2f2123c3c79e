"""Converts a float encoder to int8 for ONNX Runtime and OpenVINO, and runs it there.

Converted models are kept in build/engines. Delete that folder after changing a conversion.
"""

import os
import warnings
from importlib.metadata import version
from importlib.util import find_spec

import torch
from torch import nn

from .build_cache import BUILD, made_once

CACHE = BUILD / "engines"
PACKAGES = ("onnx", "onnxruntime", "openvino", "nncf")
MISSING = [package for package in PACKAGES if not find_spec(package)]

# These turn off usage reports, and are read on import. OpenVINO's own need openvino-telemetry,
# which `make bench-engines` leaves out.
os.environ["NNCF_CI"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class HiddenStates(nn.Module):
    """Gives a model the positional inputs and the single output that tracing needs."""

    def __init__(self, model, input_names):
        super().__init__()
        self.model, self.input_names = model, list(input_names)
        self.eval()

    def forward(self, *inputs):
        return self.model(**dict(zip(self.input_names, inputs, strict=True))).last_hidden_state


def as_arrays(inputs):
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def versions(packages):
    return [f"{name}-{version(name)}" for name in packages]


def converted(encoder, convert, file_name, packages):
    """Return the cached file that `convert(encoder, file)` writes, converting if there is none."""
    key = "_".join(versions([*packages, "torch", "transformers"]))
    folder = CACHE / encoder.name.replace("/", "--") / key
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # tracing warns of every Python branch
        return made_once(folder, lambda empty: convert(encoder, empty / file_name)) / file_name


def convert_for_onnxruntime(encoder, file):
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    model = encoder.load(attn_implementation="eager")  # the form that the optimizer recognizes
    config, example = model.config, encoder.calibration_batches()[0]
    float_file = file.with_name("float.onnx")
    torch.onnx.export(
        HiddenStates(model, example),
        tuple(example.values()),
        float_file,
        input_names=list(example),
        dynamic_axes={name: {a: f"axis_{a}" for a in encoder.dynamic_axes} for name in example},
        opset_version=17,
        dynamo=False,
    )
    optimized = optimize_model(
        str(float_file), "bert", config.num_attention_heads, config.hidden_size
    )
    fused, blocks = optimized.get_fused_operator_statistics(), config.num_hidden_layers
    assert fused["Attention"] == blocks, f"attention is not fused in all {blocks} blocks: {fused}"
    optimized.save_model_to_file(str(float_file))
    quantize_dynamic(
        float_file,
        file,
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        reduce_range=True,  # 8-bit weights saturate without VNNI; the kernels are the same
        extra_options={"DefaultTensorType": TensorProto.FLOAT},
    )
    float_file.unlink()


def convert_for_openvino(encoder, file):
    import nncf
    import openvino

    batches = encoder.calibration_batches()
    example = batches[0]
    shapes = [
        [-1 if axis in encoder.dynamic_axes else size for axis, size in enumerate(tensor.shape)]
        for tensor in example.values()
    ]
    model = openvino.convert_model(
        HiddenStates(encoder.load(), example),
        example_input=tuple(example.values()),
        input=[openvino.PartialShape(shape) for shape in shapes],
    )
    for port, name in zip(model.inputs, example, strict=True):
        port.get_tensor().set_names({name})
    quantized = nncf.quantize(
        model,
        nncf.Dataset(batches, as_arrays),
        model_type=nncf.ModelType.TRANSFORMER if encoder.is_transformer else None,
        subset_size=len(batches),
    )
    openvino.save_model(quantized, file, compress_to_fp16=False)


def onnxruntime_int8(encoder, threads):
    """Return a function from a dict of arrays to the last hidden states."""
    import onnxruntime

    file = converted(encoder, convert_for_onnxruntime, "int8.onnx", ["onnx", "onnxruntime"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    runtime = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda arrays: runtime.run(None, arrays)[0]


def openvino_int8(encoder, threads, shaped_like=None):
    """Return a function from a dict of arrays to the last hidden states, valid until its next call.

    With `shaped_like`, a dict of arrays, it is compiled for their shapes alone.
    """
    import openvino

    core = openvino.Core()
    file = converted(encoder, convert_for_openvino, "int8.xml", ["openvino", "nncf"])
    model = core.read_model(file)
    if shaped_like:
        model.reshape({name: list(array.shape) for name, array in shaped_like.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0]
