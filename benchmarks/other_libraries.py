"""Sparse and quantized matmuls of other libraries. onnxruntime and onnx are optional."""

import warnings
from functools import partial
from importlib.util import find_spec

import torch
from torch import nn

from torchsparse_ext.formats.bits import pack_bits

from .harness import seconds_of

HAS_ONNXRUNTIME = bool(find_spec("onnxruntime") and find_spec("onnx"))


def csr_linear(dense):
    """Return torch's CSR matmul, in whichever of its forms is fastest on the first input."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        csr, bias = dense.weight.detach().to_sparse_csr(), dense.bias.detach()
        indices = csr.crow_indices().int(), csr.col_indices().int()  # MKL needs int32
        weight = torch.sparse_csr_tensor(*indices, csr.values(), csr.shape)
    forms = [
        lambda x: torch.addmm(bias[:, None], weight, x.T).T,
        lambda x: torch.addmm(bias[:, None], weight, x.T.contiguous()).T,
    ]

    def product(x):
        if len(x) == 1:
            return torch.addmv(bias, weight, x[0])[None]
        if len(forms) > 1:
            forms[:] = [min(forms, key=lambda f: min(seconds_of(partial(f, x)) for _ in range(2)))]
        return forms[0](x)

    return product


def dynamic_int8(model):
    """Quantize every `nn.Linear` with torch's dynamic int8 weights and activations."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})


def matmul_nbits(packed, int8_inputs):
    """Return onnxruntime's kernel, given the same codes and scales as a symmetric int4 layer."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    matrix = packed.packed_weight.matrix()
    e = matrix.encoding
    tensors = {
        "codes": pack_bits(matrix.values, 4).view(e.rows, e.groups, -1),
        "scales": matrix.scales.float().flatten(),
        "bias": packed.bias.detach(),
    }
    node = helper.make_node(
        "MatMulNBits", ["x", "codes", "scales", "", "", "bias"], ["y"], domain="com.microsoft",
        K=e.cols, N=e.rows, bits=4, block_size=e.group_size, accuracy_level=4 if int8_inputs else 1,
    )  # fmt: skip
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]) for name in "xy")
    constants = [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in tensors.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "linear", [x], [y], constants)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise keep spinning while the next library is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runtime = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: runtime.run(None, {"x": x.numpy()})[0]
